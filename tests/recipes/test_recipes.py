import pytest
import yaml

from duo_scale.config.recipe import BASELINES
from duo_scale.config.site import load_site
from duo_scale.errors import UserError
from duo_scale.recipes.load import PACKAGED, as_written, baseline_of, load_recipe, variations_of
from duo_scale.recipes.scale import scaling


@pytest.mark.parametrize("name", [path.stem for path in PACKAGED.glob("*.yaml")])
def test_packaged_recipes_load(name, tmp_path):
    changes = ["data={train: mine.txt, tokenizer: bytes, length: 8}"]
    if name == "convert":
        (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
        changes = ["data.train=mine.txt", f"model.source={tmp_path}"]
    recipe = load_recipe(name, changes)
    assert recipe.name == name
    assert type(recipe).model_validate_json(recipe.model_dump_json()) == recipe


def test_the_study_has_three_seeds_of_each_arm_and_asks_for_text():
    with pytest.raises(UserError, match=r"data.train is missing .*--data"):
        load_recipe("small")
    study, seeds = load_recipe("small", ["data.train=mine.txt"]), {}
    for each in [study, *(baseline_of(study, kind) for kind in study.baselines), *variations_of(study)]:
        seeds.setdefault(each.objective, []).append(each.seed)
        assert (each.model, each.train) == (study.model, study.train)
    assert sorted(seeds.values()) == [[0]] + 6 * [[0, 1, 2]]
    fewer = load_recipe("small", ["data.train=mine.txt", "variations.tau-s2=null"])
    assert study.variations.keys() - fewer.variations.keys() == {"tau-s2"}
    assert not load_recipe("small", ["data.train=mine.txt", "variations=null"]).variations


def test_a_rehearsal_shortens_the_variations_too():
    varied = "variations={more-steps: {seed: 70, train: {steps: 2000000}, evaluate: {sample_steps: [64]}}}"
    (long,) = variations_of(load_recipe("owt", [varied, *scaling(load_recipe("owt", [varied]), "tiny")]))
    assert (long.train.steps, long.seed, long.evaluate.sample_steps) == (200, 70, (64,))
    with pytest.raises(UserError, match=r"changes evaluate.judge;"):
        variations_of(load_recipe("owt", ["variations={a: {evaluate: {judge: null}}}"]))


def test_a_recipe_extends_another_but_has_its_own_name(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: demo\nname: base\ntrain: {lr: 1e-4}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain: {steps: 7}")
    recipe = load_recipe(str(tmp_path / "mine.yaml"), ["seed=3"])
    assert (recipe.name, recipe.seed, recipe.train.steps, recipe.train.lr) == ("mine", 3, 7, 1e-4)
    assert recipe.train.batch == load_recipe("demo").train.batch


@pytest.mark.parametrize("kind", BASELINES)
def test_a_baseline_differs_from_its_recipe_only_in_the_method(kind):
    owt, baseline = load_recipe("owt"), load_recipe(f"owt-{kind}")
    assert baseline == baseline_of(owt, kind) == baseline_of(load_recipe("owt-mdlm"), kind)
    assert (baseline.name, baseline.objective.kind) == (f"owt-{kind}", kind)
    assert baseline.distill == (owt.distill if kind == "mdlm" else None)
    assert (
        baseline.model_copy(update={"name": "owt", "objective": owt.objective, "distill": owt.distill}) == owt
    )


def test_a_window_in_another_unit_replaces_the_old_one():
    window = load_recipe("demo", ["objective.curriculum.window.t=[0.03, 0.15]"]).curriculum.window
    assert (window.t, window.alpha) == ((0.03, 0.15), None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_loads(tmp_path, encoding):
    (tmp_path / "mine.yaml").write_bytes("extends: demo\r\n# τ\r\nseed: 4\r\n".encode(encoding))
    assert load_recipe(str(tmp_path / "mine.yaml")).seed == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", r"unknown key train.stpes \(did you mean steps\?\)"),
        ("objective.curriculum.tua=3", r"did you mean tau\?"),
        ("data.train={url: a.csv, colum: b}", r"did you mean column\?"),
        ("xyz=1", "the keys here are version, name"),
        ("train.steps=0", "train.steps must be greater than 0"),
        ("train.steps=true", "train.steps: .*number"),
        ("resources.compile=off", "resources.compile: .*one of auto, none, head, all"),
        ("train.lr=.nan", "train.lr: .*finite"),
        ("train.steps", "section.key=value"),
        ("objective.curriculum.window.alpha=[0.9, 0.1]", "is empty"),
        ("objective.curriculum.window.t=[0, 1]", "strictly between"),
        ("objective.curriculum.window={t: [0.1, 0.2], gamma: [1, 2]}", "exactly one"),
        ("objective.curriculum.schedule=log-linear", "final_tau above 0"),
        ("objective.curriculum.final_tau=0.1", "no effect"),
        ("model.heads=5", "multiple of twice"),
        ("distill.rounds=8", "would pass 1"),
        ("name=../up", "cannot name a run"),
        ("data.hold_out=1.5", "whole number"),
        ("objective.kind=mldm", "objective: the kind must be one of ar, mdlm"),
        (
            "objective={kind: mdlm, curriculum: {steps: 1}}",
            "unknown key objective.curriculum .*time_conditioning",
        ),
        ("baselines=ar,gpt", "baselines.1: .*'mdlm'"),
        ("version=2", "upgrade"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("demo", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: demo\nseed: 1\nseed: 2", "line 3: .*seed is given twice"),
        ("extends: demo\ntrain:\n\tsteps: 2", "line 3: not valid YAML"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: dmeo", "no recipe 'dmeo'"),
        ("extends: ~nobody-here/a.yaml", "no recipe"),
        ("", "not a recipe"),
        ("seed: 1", "data is missing"),
        ("!!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_broken_files_are_explained(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(str(tmp_path / "mine.yaml"))


def doubling(form):
    """Aliases that stand for 2**40 values."""
    levels = (f"a{n + 1}: &a{n + 1} " + form.replace("X", f"*a{n}") for n in range(40))
    return "{a0: &a0 {x: 1}, " + ", ".join(levels) + "}"


UNREADABLE = {
    "aliases": (doubling("[X, X]"), "limit of 50,000 values"),
    "merges": (doubling("{<<: [X, X]}"), "limit of 50,000 values"),
    "long-aliases": ("[&a " + "x" * 2000 + ", *a" * 1000 + "]", "1,048,576 characters"),
    "cycle": ("&a {b: *a}", "inside its own value"),
    "deep": ("[" * 1000 + "]" * 1000, "limit of 50 levels"),
    "deep-aliases": ("[&a " + "[" * 30 + "]" * 30 + ", " + "[" * 30 + "*a" + "]" * 31, "limit of 50 levels"),
    "large": ("x" * (2**20 + 1), "limit of 1,048,576 bytes"),
    "digits": ("1" * 5000, "line 1: .*cannot be read as int"),
    "bool": ("!!bool maybe", "cannot be read as bool"),
    "map": ("!!map text", "expected a mapping"),
    "escape": (r'"\UFFFFFFFF"', "not valid YAML"),
}


@pytest.mark.parametrize(("value", "message"), UNREADABLE.values(), ids=UNREADABLE)
def test_recipes_sites_and_overrides_refuse_the_same_yaml(tmp_path, value, message):
    path = tmp_path / "mine.yaml"
    path.write_text(f"seed: {value}")
    for load in (load_recipe, load_site, lambda _: load_recipe("demo", [f"seed={value}"])):
        with pytest.raises(UserError, match=message):
            load(str(path))


def test_keys_and_chains_of_recipes_have_a_depth_limit(tmp_path):
    with pytest.raises(UserError, match="limit of 50 levels"):
        load_recipe("demo", ["variations" + ".a" * 2000 + "=1"])
    for number in range(60):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(UserError, match="limit of 50 recipes"):
        load_recipe(str(tmp_path / "0.yaml"))


def test_aliases_may_share_settings():
    recipe = load_recipe("demo", ["variations={a: &a {train: {steps: 7}}, b: {<<: *a, seed: 2}}"])
    assert [(each.seed, each.train.steps) for each in variations_of(recipe)] == [(0, 7), (2, 7)]


@pytest.mark.parametrize("name", ["2026-12-01", "2026-13-01"])
def test_what_looks_like_a_date_is_text(name):
    assert load_recipe("demo", [f"name={name}"]).name == name


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@bucket/a.txt",
        "s3://me:a/hunter2+b@bucket/a.txt",
        "https://localhost/a.txt?X-Amz-Signature=hunter2",
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(url):
    with pytest.raises(UserError, match="through the environment") as refusal:
        load_recipe("demo", [{"data": {"train": url}}])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "changes", "minutes"),
    [
        *((name, [], 10) for name in ("owt", "lm1b", "owt-fast", "lm1b-fast", "owt-mdlm", "sweep-tau")),
        ("owt", ["cadence.checkpoint_minutes=3"], 3),
        ("owt", ["cadence.checkpoint_minutes=null"], None),
        ("owt", ["cadence.checkpoint_every=1000"], None),
        ("owt", ["cadence.checkpoint_every=7"], None),
        ("lm1b", ["train={steps: 3000, batch: 8}", "distill=null"], None),
        ("lm1b", ["train={steps: 3000, batch: 8}"], 10),
        ("demo", [], None),
    ],
)
def test_a_large_recipe_saves_by_the_clock_unless_it_says_otherwise(tmp_path, name, changes, minutes):
    recipe = load_recipe(name, changes)
    assert recipe.cadence.checkpoint_minutes == minutes
    assert baseline_of(recipe, "ar").cadence == recipe.cadence
    # As a sweep writes its winner.
    written = tmp_path / "written.yaml"
    written.write_text(yaml.safe_dump(as_written(recipe)))
    assert load_recipe(str(written)).cadence == recipe.cadence
    by_steps = load_recipe(str(written), ["cadence.checkpoint_every=5"]).cadence
    assert by_steps.checkpoint_minutes == (3 if minutes == 3 else None)


@pytest.mark.parametrize(
    ("overrides", "distillers"),
    [
        ([], [(None, 15), ("moment-matching", 200)]),
        (["distill.also=moment-matching"], [(None, 15), ("moment-matching", 200)]),
        (["distill.kind=moment-matching"], [("moment-matching", 200)]),
        (["distill.also=null"], [(None, 15)]),
        (["distill.also.moment-matching=null"], [(None, 15)]),
        (["distill.also=null", "distill.also=moment-matching"], [(None, 15), ("moment-matching", 15)]),
        (["objective.kind=mdlm"], [(None, 15), ("moment-matching", 200)]),
        (["objective.kind=ar"], [(None, 15)]),
    ],
)
def test_further_distillers_are_added_chosen_and_taken_out(tmp_path, overrides, distillers):
    both = {"distill": {"steps": 15, "also": {"moment-matching": {"steps": 200}}}}
    recipe = load_recipe("owt", [both, *overrides])
    assert [(section.kind, section.steps) for section in recipe.distill.sections] == distillers
    written = tmp_path / "written.yaml"
    written.write_text(yaml.safe_dump(as_written(recipe)))
    assert load_recipe(str(written)) == recipe


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("owt", "distill.also=mm", "must be one of dcd, moment-matching, sdtt"),
        ("owt", "distill.also=dcd", "already the distiller"),
        ("owt", "distill.also=sdtt", "sdtt cannot distil the method duo"),
        ("owt", "distill.also.moment-matching.sampling_step=2", "did you mean sampling_steps"),
        ("owt-ar", "distill.also=moment-matching", "cannot distil the method ar"),
        ("owt-ar", "distill.kind=moment-matching", "cannot distil the method ar"),
    ],
)
def test_a_distiller_that_cannot_run_is_refused(recipe, override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(recipe, [override])


def test_a_rehearsal_shortens_every_distiller_but_not_the_steps_that_it_is_trained_for():
    asked = ["distill.also=moment-matching", "variations.four.distill.also.moment-matching.sampling_steps=4"]
    small = load_recipe("owt", [*asked, *scaling(load_recipe("owt", asked), "tiny")])
    assert [section.steps for section in small.distill.sections] == [5, 5]
    (varied,) = variations_of(small)
    assert varied.distill.also["moment-matching"].settings["sampling_steps"] == 4
