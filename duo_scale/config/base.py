"""What all settings share."""

import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, field_validator

_CREDENTIALS = re.compile(
    r"://[^/]*:[^/]*@|://[^/@:\[]+:(?![0-9]+/)[^@]*@|https?://[^/]*@"
    r"|://.*[?&][\w-]*(signature|sig|token|credential|secret|key|password)=",
    re.IGNORECASE,
)

# The context in which a record is validated as it is read back. What a user gives has none.
STORED = "stored"


def is_stored(info: ValidationInfo) -> bool:
    """Says whether the value being validated comes from a stored record, and not from a user."""
    return info.context == STORED


class Settings(BaseModel):
    """The base of all settings. They are frozen and refuse unknown keys, so a typo cannot cost a run."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _truth_is_not_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuses YAML's `on`, `off`, `yes` and `no` where they would pass for 1 and 0."""
        wanted = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and wanted not in (bool, bool | None):
            choices = ", ".join(map(str, get_args(wanted))) if get_origin(wanted) is Literal else None
            needed = f"one of {choices}" if choices else "a number or a name"
            raise ValueError(f"needs {needed}, and got a yes or a no")
        return value


def has_credentials(url: str) -> bool:
    return _CREDENTIALS.search(url) is not None


def without_credentials(url: str) -> str:
    """Refuses a URL that carries a secret, as URLs end up in manifests and logs."""
    if has_credentials(url):
        raise ValueError(
            "the URL holds a password, token or signature, which would be written to manifests and logs; "
            "pass credentials through the environment instead"
        )
    return url


Url = Annotated[str, AfterValidator(without_credentials)]
