"""A callback with a setting that the release wrote into the run's record."""

from duo_scale import ext


@ext.register("tracker")
class Tracker(ext.Callback):
    api_key: str = ""
