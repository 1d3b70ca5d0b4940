"""The code that exists only to open what earlier releases stored, by format and version.

- `records_v1_v2` gives an old record today's fields, and finds the data that it names by a whole path.
- `packing_v1` has the rules by which packing version 1 read text and held rows out.
- `packing_v1_runs` corrects what a run on such rows recorded about its validation.
- `bounds_v1_v2` corrects stored likelihood bounds, or finds that they must be computed again.

The rest of the package calls these modules, so they lie below `storage` and import only settings. The
exception is `bounds_v1_v2`, which reads runs and their rows, and so lies above `registry`.

These rules need the code around them, and stay there:

- `pipeline/artifacts.py`: `data_to_read` decides whether a run takes over packing version 1 from its parent.
- `cli/prepare_command.py`: a folder that packing version 1 filled is looked for by those rules.
- `tasks/forms.py`: `pair_share_of` counts the share of pairs that a run's record of version 2 lacks.
- `tasks/evaluation_specs.py`: `SampleTask.is_right` rejects samples of version 1 with a misencoded prompt.
- `sweeps/status.py`: `_possible_judges` finds the judge that a trial's score of version 1 does not name.
"""
