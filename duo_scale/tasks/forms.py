"""Choosing how a model is given a prompt: as text to go on with, or as the first half of a pair."""

from dataclasses import dataclass, replace
from typing import Self, get_args

from duo_scale.config.recipe import Form, FormChoice, HarnessSettings, ItemScoring, Sampling
from duo_scale.config.turns import Turns
from duo_scale.data.shards import Dataset
from duo_scale.errors import UserError
from duo_scale.registry.records import RunRecord
from duo_scale.storage.store import Store


def pair_share_of(record: RunRecord, root: Store) -> float:
    """Returns the share of the run's training rows that were pairs."""
    if record.pair_share is not None:
        return record.pair_share
    # A record of an earlier format version lacks the share.
    ref = record.train_data.ref if record.train_data else None
    if record.trained_on_pairs and ref and ref.mixture and (data := Dataset.find(root, ref)):
        return data.pair_share
    return float(record.trained_on_pairs)


@dataclass(frozen=True)
class FormChooser:
    """Puts the form into the settings of a result, and so into its key.

    It is left unset where it is the one that the model was always asked in, so stored results are found.
    """

    pair_share: float
    asked: FormChoice

    @classmethod
    def of(cls, record: RunRecord, root: Store, asked: FormChoice) -> Self:
        if asked not in get_args(FormChoice):
            raise UserError(f"form must be one of {', '.join(get_args(FormChoice))}, not {asked!r}")
        return cls(pair_share_of(record, root), asked)

    @property
    def usual(self) -> Form:
        """The form of a prompt that shows none of its own: that of most training rows."""
        if self.asked != "auto":
            return self.asked
        return "pair" if self.pair_share > 0.5 else "text"

    def fixed(self) -> Self:
        """Returns a chooser that gives every item the usual form."""
        return replace(self, asked=self.usual)

    def _omit_if_implied(self, form: Form) -> Form | None:
        """Returns None for the form that settings imply when they name none."""
        implied = "pair" if self.pair_share > 0 else "text"
        return None if form == implied else form

    def for_sampling(self, settings: Sampling) -> Sampling:
        if settings.is_unconditioned:
            return settings
        form = self.usual
        chats = sum(isinstance(prompt, Turns) for prompt in settings.prompts)
        if chats and self.asked == "auto" and self.pair_share > 0:
            if form == "text" and chats < len(settings.prompts):
                raise UserError(
                    f"{chats:,} of the {len(settings.prompts):,} prompts are chats, which this model "
                    "answers, and it would go on from the others as text. Give each kind apart, or choose "
                    "for all with --form pair or --form text"
                )
            form = "pair"
        return settings.model_copy(update={"form": self._omit_if_implied(form)})

    def for_scoring(self, settings: ItemScoring) -> ItemScoring:
        is_by_item = self.asked == "auto" and 0 < self.pair_share < 1
        form = "auto" if is_by_item else self._omit_if_implied(self.usual)
        return settings.model_copy(update={"form": form})

    def for_harness(self, settings: HarnessSettings) -> HarnessSettings:
        # A model of pairs always names its form. Its stored results that name none were asked with a space
        # too many, and must not be found.
        is_plain = self.usual == "text" and self.pair_share == 0
        return settings.model_copy(update={"form": None if is_plain else self.usual})
