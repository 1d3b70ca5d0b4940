"""What a run's record keeps of its method, so that listing and reporting the run need none of its code."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from duo_scale.config.choice import omit_if_default
from duo_scale.diffusion.processes import TRAITS_OF_PROCESS
from duo_scale.storage.records import Part

DISTILLER_LABEL = "[a-z][a-z-]{0,11}"
_USUAL_STEPS = 32


class MethodTraits(Part):
    """The attributes that describe a run's method. `Method` has them under the same names."""

    title: str
    process: Annotated[str, Field(min_length=1)]
    # The label of the recipe's distiller. It names the rounds, and so folders.
    distiller: Annotated[str, Field(pattern=f"^{DISTILLER_LABEL}$")] | None
    is_causal: bool = False
    has_mask_token: bool = False
    keeps_unmasked_tokens: bool = False
    has_continuous_latents: bool = False
    # The size of its blocks, which `Method` has in its `block_layout`.
    block: int | None = omit_if_default(None)

    @property
    def is_left_to_right(self) -> bool:
        """Whether it writes a token or a block at a time, and so never sees what comes later."""
        return self.is_causal or self.block is not None

    @property
    def usual_steps(self) -> int:
        """The sampling steps, for a row or for each block, where none are asked for."""
        return min(_USUAL_STEPS, self.block or _USUAL_STEPS)

    @model_validator(mode="before")
    @classmethod
    def _with_implied_traits(cls, given: Any) -> Any:
        """Fills in the traits that a built-in process implies, where they are not stated.

        The papers' methods in the report state none, and nor does a run's record before format version 3.
        """
        if not isinstance(given, dict):
            return given
        return TRAITS_OF_PROCESS.get(str(given.get("process")), {}) | given
