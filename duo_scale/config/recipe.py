"""A recipe: the experiment, which decides a run's identity, and the way it is run, which does not."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from duo_scale.config.base import Settings, Url, is_stored
from duo_scale.config.choice import Choice, MethodChoice, NetworkChoice, PluginRef, omit_if_default
from duo_scale.config.limits import (
    MOST_SAMPLED_TOKENS,
    MOST_SAMPLES,
    MOST_SHOTS,
    Draws,
    NewTokens,
    SampleCount,
    SampleSteps,
    at_most,
)
from duo_scale.config.secrets import WITHOUT_SECRETS
from duo_scale.config.source import HoldOut, Source
from duo_scale.config.sweep import Sweep
from duo_scale.config.training import Curriculum, Distillation, Optimization
from duo_scale.config.turns import TextOrTurns

RECIPE_VERSION = 1
RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,119}")

DEFAULT_JUDGE = "openai-community/gpt2-large"
# As a recipe's judge: its own autoregressive baseline, which needs no download.
OWN_JUDGE = "builtin:ar"

_FRONTIER_TEMPERATURES = (0.7, 0.8, 0.9, 1.0, 1.1)
# A Transformer's plain and nucleus samples are not yet a frontier.
FRONTIER_POINTS = 3

Protocol = Literal["paper", "strict"]
Scale = Literal["tiny", "small"]
# How a model is given a prompt: as text to go on with, or as the first half of a pair.
Form = Literal["text", "pair"]
FormChoice = Literal["auto", Form]
# The share of examples that may be left out, or of prompts that may be cut, unless more is asked for.
MAX_TOO_LONG = 0.01
Share = Annotated[float, Field(ge=0, le=1)]
_Compared = Literal[
    "ar", "mdlm", "sedd-absorb", "d3pm-absorb", "udlm", "sedd-uniform", "d3pm-uniform", "plaid"
]
Quoted = Literal["transformer-xl", "omninet", "bert-mouth", "diffusion-bert", "diffusion-lm"]
Baseline = Literal[_Compared, Quoted]
# What `all` stands for. Those that the paper only quotes are asked for by name.
BASELINES: tuple[Baseline, ...] = get_args(_Compared)
QUOTED: tuple[Baseline, ...] = get_args(Quoted)


def _run_name(name: str) -> str:
    if not RUN_NAME.fullmatch(name) or len(name) > 100:
        raise ValueError(
            f"{name!r} cannot name a run: use up to 100 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name


def _trained_ref(ref: str) -> str:
    if not re.fullmatch(rf"{RUN_NAME.pattern}@[1-9][0-9]*", ref):
        raise ValueError("name one checkpoint, as RUN@STEP; to fine-tune a model or an import, use init_from")
    return ref


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _baseline_list(value: Any) -> Any:
    """Splits names that have commas between them, of which one may be `all`."""
    if not isinstance(value, str):
        return value
    kinds: list[str] = []
    for name in map(str.strip, value.split(",")):
        kinds += BASELINES if name == "all" else [name]
    return kinds


def _without_nulls(value: Any) -> Any:
    """Applies null, which takes out one entry that a recipe has inherited, or all of them."""
    if isinstance(value, dict):
        return {key: entry for key, entry in value.items() if entry is not None}
    return {} if value is None else value


Sources = Annotated[tuple[Source, ...], BeforeValidator(_as_list)]
Choices = Annotated[tuple[Choice, ...], WITHOUT_SECRETS, BeforeValidator(_as_list)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopP = Annotated[float, Field(gt=0, le=1)]
Variations = dict[Annotated[str, AfterValidator(_run_name)], dict[str, Any]]


class Data(Settings):
    """The text to learn from. `train` and `validation` each name text, or one prepared data set."""

    train: Sources = Field(min_length=1)
    validation: Sources = ()
    # Used when `validation` is empty: how much of the end of each file of `train` is kept aside.
    hold_out: HoldOut = 0.05
    tokenizer: Url
    max_too_long: Share = omit_if_default(MAX_TOO_LONG)
    length: int = Field(ge=3)

    @model_validator(mode="after")
    def _mixtures_are_whole(self) -> Self:
        for sources in (self.train, self.validation):
            if len({source.weight is None for source in sources}) > 1:
                raise ValueError("give every source of a mixture a weight, or none of them")
            if any(source.hold_out and (self.validation or not source.weight) for source in sources):
                raise ValueError("a source's own hold_out needs a weight, and no data.validation")
        return self


class Sampling(Settings):
    """A request for samples. All of it is part of their key."""

    steps: SampleSteps
    count: SampleCount
    seed: NonNegativeInt = 0
    prompt: str = ""
    # Text with gaps to fill: {5} stands for five tokens.
    infill: str = ""
    top_p: TopP = 1.0
    greedy_tail: bool = False
    # None for the method's own.
    sampler: Choice | None = omit_if_default(None)
    # Each gets `count` answers.
    prompts: tuple[TextOrTurns, ...] = omit_if_default(())
    temperature: Temperature = omit_if_default(1.0)
    # Drawn after the given text, by a sliding window if need be. None fills one row.
    new_tokens: NewTokens | None = omit_if_default(None)
    # None for a pair if the model has learnt any, and otherwise text.
    form: Form | None = omit_if_default(None)
    # The power of the prediction with the prompt, against that without it. 1 is no guidance.
    guidance: Annotated[float, Field(ge=0, le=100)] = omit_if_default(1.0)

    @property
    def rows(self) -> int:
        return self.count * max(1, len(self.prompts))

    @property
    def is_unconditioned(self) -> bool:
        """Whether each sample is one whole row that the model drew freely."""
        return not (self.prompt or self.prompts or self.infill or self.new_tokens)

    @model_validator(mode="after")
    def _one_text_is_given(self) -> Self:
        if self.prompt and self.infill:
            raise ValueError("give a prompt or a text to infill, not both")
        if self.prompts and (self.prompt or self.infill):
            raise ValueError("a list of prompts takes the place of a prompt or a text to infill")
        return self


class Scoring(Settings):
    """How a likelihood bound is estimated on a data set."""

    protocol: Protocol = "paper"
    draws: Draws = 1
    rows: PositiveInt | None = None
    seed: NonNegativeInt = 0


class ItemScoring(Settings):
    """How responses are scored, given their prompts."""

    draws: Draws = Field(default=128, ge=2)
    seed: NonNegativeInt = 0
    # Also find out whether sampling at temperature 0, in this many steps, gives each response.
    greedy_steps: SampleSteps | None = None
    # As in Sampling. With auto, each item is scored in the form that it has.
    form: FormChoice | None = omit_if_default(None)


class HarnessSettings(Settings):
    """How lm-eval's tasks are put to a model."""

    draws: Draws = Field(default=128, ge=2)
    steps: SampleSteps = 32
    seed: NonNegativeInt = 0
    # None for each task's own number of examples, and for all its documents.
    shots: Annotated[NonNegativeInt, at_most(MOST_SHOTS)] | None = None
    limit: PositiveInt | None = None
    form: Form | None = omit_if_default(None)

    @property
    def scoring(self) -> ItemScoring:
        return ItemScoring(draws=self.draws, seed=self.seed, greedy_steps=self.steps)


class Frontier(Settings):
    """The points along which quality is traded for diversity."""

    temperatures: tuple[Temperature, ...] = ()
    nuclei: tuple[TopP, ...] = ()
    # By default, all of `sample_steps`.
    sample_steps: tuple[SampleSteps, ...] = ()

    @property
    def points(self) -> list[dict[str, float]]:
        """The temperature and top-p of each point. A lone nucleus holds for every temperature."""
        nuclei = self.nuclei or (1.0,)
        usual_temperatures = (1.0,) if len(nuclei) > 1 else _FRONTIER_TEMPERATURES
        temperatures = self.temperatures or usual_temperatures
        return [
            {"temperature": temperature, "top_p": top_p} for top_p in nuclei for temperature in temperatures
        ]

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        temperatures = {point["temperature"] for point in self.points}
        nuclei = {point["top_p"] for point in self.points}
        if max(len(temperatures), len(nuclei)) < FRONTIER_POINTS:
            raise ValueError(f"a frontier needs at least {FRONTIER_POINTS} temperatures, or as many nuclei")
        return self


class Evaluation(Settings):
    """What `reproduce` measures once the models exist."""

    draws: Draws = 1
    sample_steps: tuple[SampleSteps, ...] = (8, 16, 32, 64, 128, 256, 512, 1024)
    samples: SampleCount = 800
    # Scores the samples: a Hugging Face name or folder, an autoregressive run, or OWN_JUDGE.
    judge: Annotated[Url, Field(min_length=1)] | None = DEFAULT_JUDGE
    # Trains OWN_JUDGE for this long, as a run of its own and not as the baseline.
    judge_steps: PositiveInt | None = None
    # Other text to score, by name. It is packed with no EOS between documents, as the paper's Table 2 is.
    zero_shot: dict[str, Sources | None] = Field(default_factory=dict)
    # Used beside each method's own sampler, on the methods that they suit.
    samplers: Choices = omit_if_default(())
    # Measured on every set of samples.
    metrics: Choices = omit_if_default(())
    frontier: Frontier | None = omit_if_default(None)


class Cadence(Settings):
    """How often a run logs, saves and validates, in steps. None of it changes the weights."""

    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt = 1000
    # Takes the place of checkpoint_every. A large recipe that gives neither gets this one as it is loaded.
    checkpoint_minutes: PositiveFloat | None = omit_if_default(None)
    validate_every: PositiveInt = 10_000
    validation_rows: PositiveInt = 4096
    # With each validation: batches for the gradient's variance, and samples for TensorBoard.
    variance_batches: NonNegativeInt | None = None
    sample_texts: Annotated[NonNegativeInt, at_most(MOST_SAMPLES)] | None = None
    # Steps near the start of each launch that the first worker records a profiler trace of.
    trace_steps: NonNegativeInt = 0
    # Kept besides the best checkpoint and any teacher: the last few, and a milestone every so many steps.
    keep: PositiveInt = 3
    keep_every: PositiveInt = 100_000
    callbacks: Choices = omit_if_default(())
    # A run is stopped after this many validations in a row that are worse than guessing. None never stops it.
    patience: Annotated[int, Field(ge=2)] | None = omit_if_default(3)

    @model_validator(mode="after")
    def _a_variance_needs_two(self) -> Self:
        if self.variance_batches == 1:
            raise ValueError("variance_batches must be 0, or at least 2")
        return self


class Resources(Settings):
    """What a launch runs on. It may differ from one resume to the next."""

    workers: PositiveInt | None = None
    # On a Ray cluster: go on with as few as this, and grow back to `workers` when there is room.
    min_workers: PositiveInt | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch: PositiveInt | None = None
    compile: Literal["auto", "none", "head", "all"] = "auto"
    activation_checkpointing: bool = False
    # The spending cap on all the runs of a command, over all their launches. A CPU worker counts as a GPU.
    max_gpu_hours: PositiveFloat | None = omit_if_default(None)

    @model_validator(mode="after")
    def _range_is_in_order(self) -> Self:
        if self.workers and (self.min_workers or 0) > self.workers:
            raise ValueError(f"min_workers ({self.min_workers}) is above workers ({self.workers})")
        return self

    def rows_at_once(self, length: int) -> int:
        return self.micro_batch or max(1, 16_384 // length)


class Recipe(Settings):
    """An experiment and the way it is run. docs/recipes.md describes every key."""

    version: int = RECIPE_VERSION
    name: Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_run_name)]
    # Set by --scale: the run is a rehearsal, and its figures cannot be compared with the paper's.
    scale: Scale | None = None
    seed: NonNegativeInt = 0
    # RUN@STEP: take over that checkpoint's weights, optimiser and step, and train on under this recipe.
    start_from: Annotated[str, AfterValidator(_trained_ref)] | None = None
    # Fine-tuning: a new run from that checkpoint's EMA weights. Loading the recipe makes it RUN@STEP.
    init_from: str | None = omit_if_default(None)
    data: Data
    plugins: tuple[PluginRef, ...] = omit_if_default(())
    model: NetworkChoice = NetworkChoice()
    objective: MethodChoice = MethodChoice()
    train: Optimization = Optimization()
    distill: Distillation | None = None
    evaluate: Evaluation = Evaluation()
    cadence: Cadence = Cadence()
    resources: Resources = Resources()
    sweep: Annotated[Sweep | None, WITHOUT_SECRETS] = None
    # Other methods that `reproduce` trains and evaluates in the same way.
    baselines: Annotated[tuple[Baseline, ...], BeforeValidator(_baseline_list)] = ()
    # Further runs, each named after its key, with these changes to this recipe. They share its judge.
    variations: Annotated[Variations, WITHOUT_SECRETS, BeforeValidator(_without_nulls)] = Field(
        default_factory=dict
    )

    def name_with(self, suffix: str, longest_stem: int) -> str:
        """Returns the recipe's name with the suffix added.

        A baseline's kind stays last, so that owt-mdlm and the baselines of owt come to the same name.
        """
        stem = self.name.removesuffix(f"-{self.objective.kind}")
        return f"{stem[:longest_stem]}-{suffix}{self.name[len(stem) :]}"

    @property
    def as_chosen(self) -> "Recipe":
        """The recipe as it is compared and shown."""
        return self.model_copy(update={"model": self.model.as_chosen})

    @property
    def parent(self) -> str | None:
        """The checkpoint that the run starts from.

        A fine-tuning run that is trained longer also has `init_from`, but goes on from `start_from`.
        """
        return self.start_from or self.init_from

    @property
    def curriculum(self) -> Curriculum | None:
        """The method's setting `curriculum`, which has one form so that sweeps and plots can read it."""
        given = self.objective.settings.get("curriculum")
        return None if given is None else Curriculum.model_validate(given)

    @property
    def weight_plugins(self) -> list[str]:
        """The plug-ins whose code decides the weights."""
        distillations = self.distill.sections if self.distill else []
        chosen: list[Choice | Distillation] = [self.objective, self.model, *distillations]
        for stage in (self.train, *distillations):
            chosen += [stage.optimizer, stage.schedule]
        return sorted({choice.plugin for choice in chosen if choice.plugin})

    @property
    def for_each_distiller(self) -> list["Recipe"]:
        """This recipe once for each of its distillers, with that one alone as its `distill` section."""
        sections = self.distill.sections if self.distill else []
        return [self.model_copy(update={"distill": section}) for section in sections]

    @model_validator(mode="after")
    def _samples_fit_in_memory(self, info: ValidationInfo) -> Self:
        """Refuses too many samples now, and not only after all the training."""
        counts = {
            "evaluate.samples": self.evaluate.samples if self.evaluate.sample_steps else 0,
            "cadence.sample_texts": self.cadence.sample_texts or 0,
        }
        for key, count in counts.items():
            if count * self.data.length > MOST_SAMPLED_TOKENS and not is_stored(info):
                raise ValueError(
                    f"{key}: {count:,} samples of {self.data.length:,} tokens are over the limit of "
                    f"{MOST_SAMPLED_TOKENS:,} tokens in all"
                )
        return self

    @model_validator(mode="after")
    def _is_a_known_version(self) -> Self:
        if self.version != RECIPE_VERSION:
            raise ValueError(
                f"this release reads recipes of version {RECIPE_VERSION}, not {self.version}; "
                "upgrade duo-scale"
            )
        return self
