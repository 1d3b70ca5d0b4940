"""The methods that a recipe can train, and the settings of each."""

import functools
import operator
import typing
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, NonNegativeFloat, PositiveInt, Tag

from duo_scale.config.base import Settings
from duo_scale.config.method import Curriculum

Baseline = Literal[
    "ar", "mdlm", "sedd-absorb", "d3pm-absorb", "udlm", "sedd-uniform", "d3pm-uniform", "plaid"
]
BASELINES: tuple[Baseline, ...] = typing.get_args(Baseline)


class _Method(Settings):
    title: ClassVar[str]
    process: ClassVar[Literal["autoregressive", "absorbing", "uniform", "gaussian"]]
    # How it is distilled, if it can be. This also names its rounds.
    distiller: ClassVar[Literal["dcd", "sdtt"] | None] = None

    @property
    def is_causal(self) -> bool:
        return self.process == "autoregressive"

    @property
    def teacher_calls(self) -> int:
        """In a step of distillation."""
        return 2 if self.distiller == "sdtt" else 1


class Duo(_Method):
    title, process, distiller = "Duo", "uniform", "dcd"

    kind: Literal["duo"] = "duo"
    curriculum: Curriculum | None = None


class Udlm(_Method):
    title, process, distiller = "UDLM", "uniform", "dcd"

    kind: Literal["udlm"] = "udlm"


class Autoregressive(_Method):
    title, process = "Transformer", "autoregressive"

    kind: Literal["ar"] = "ar"


class Mdlm(_Method):
    title, process, distiller = "MDLM", "absorbing", "sdtt"

    kind: Literal["mdlm"] = "mdlm"
    time_conditioning: bool = False


class SeddAbsorb(_Method):
    title, process = "SEDD Absorb", "absorbing"

    kind: Literal["sedd-absorb"] = "sedd-absorb"


class SeddUniform(_Method):
    title, process = "SEDD Uniform", "uniform"

    kind: Literal["sedd-uniform"] = "sedd-uniform"


class D3pmAbsorb(_Method):
    title, process = "D3PM Absorb", "absorbing"

    kind: Literal["d3pm-absorb"] = "d3pm-absorb"
    levels: PositiveInt = 1000
    # λ, the weight of the cross-entropy that training adds to the bound.
    auxiliary: NonNegativeFloat = 0.01


class D3pmUniform(_Method):
    title, process = "D3PM Uniform", "uniform"

    kind: Literal["d3pm-uniform"] = "d3pm-uniform"
    levels: PositiveInt = 1000
    auxiliary: NonNegativeFloat = 0.0


class Plaid(_Method):
    title, process = "Plaid", "gaussian"

    kind: Literal["plaid"] = "plaid"
    embedding_width: PositiveInt = 16


AnyMethod = Autoregressive | Mdlm | SeddAbsorb | D3pmAbsorb | Duo | Udlm | SeddUniform | D3pmUniform | Plaid
METHODS: dict[str, type[AnyMethod]] = {method().kind: method for method in typing.get_args(AnyMethod)}


def _kind(value: Any) -> str:
    return str(value.get("kind", "duo") if isinstance(value, dict) else getattr(value, "kind", "duo"))


if TYPE_CHECKING:
    MethodSettings = AnyMethod
else:
    MethodSettings = Annotated[
        functools.reduce(operator.or_, (Annotated[method, Tag(kind)] for kind, method in METHODS.items())),
        Discriminator(
            _kind,
            custom_error_type="kind",
            custom_error_message=f"the kind must be one of {', '.join(METHODS)}",
        ),
    ]
