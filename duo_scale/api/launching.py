"""The options that say where work runs, and the training commands. The command line shares them."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from duo_scale.config.recipe import Recipe, Resources
from duo_scale.config.site import load_site
from duo_scale.config.validation import validate
from duo_scale.pipeline.requests import DistillRequest, Request, TrainRequest
from duo_scale.pipeline.run import Outcome, Pipeline
from duo_scale.recipes.notebook import running_definitions
from duo_scale.recipes.options import resolve_recipe, resolve_resources
from duo_scale.registry.catalog import Registry
from duo_scale.runtime.display import display
from duo_scale.storage.store import open_root

# A source as a recipe gives it: a URL alone, or a URL with its reading options.
GivenSource = str | dict[str, Any]
GivenData = GivenSource | list[GivenSource]
# A packaged recipe's name, a YAML file, or what such a file would hold.
GivenRecipe = str | dict[str, Any]


class LaunchResult(NamedTuple):
    """The outcome of a request, and the registry in which to look up its results."""

    registry: Registry
    outcome: Outcome


@dataclass(frozen=True)
class LaunchOptions:
    """The options that all commands with workers have."""

    root: str | os.PathLike[str] | None
    workers: int | None
    on: str | None
    site: str | None
    overrides: Sequence[str] | None
    detach: bool = False
    dry_run: bool = False

    def recipe(
        self,
        recipe: GivenRecipe,
        name: str | None,
        data: GivenData | None,
        scale: str | None,
        *,
        baselines: str | None = None,
        teacher: str | None = None,
    ) -> Recipe:
        """Loads a recipe, with the changes that these options and the command's own make to it."""
        return resolve_recipe(
            recipe, self.overrides, self.workers, name, data, scale, baselines, self.root, teacher
        )

    def resources(self) -> Resources:
        """Returns the resources of a command that has no recipe."""
        return resolve_resources(self.overrides, self.workers)

    @contextlib.contextmanager
    def pipeline(self) -> Iterator[Pipeline]:
        """Opens a pipeline that shows its progress on standard error."""
        site = load_site(self.site, list(self.overrides or ()))
        registry = Registry(open_root(self.root))
        # The command line gives a member of an enum.
        on = None if self.on is None else str(self.on)
        with running_definitions(), display() as report:
            yield Pipeline(registry, report, site, on, self.detach, self.dry_run)

    def run(self, make_request: Callable[[Registry], Request]) -> LaunchResult:
        """Opens the root, makes a request from what is in it, and runs that request."""
        with self.pipeline() as pipeline:
            outcome = pipeline.run(make_request(pipeline.registry))
        return LaunchResult(pipeline.registry, outcome)


def run_training(
    options: LaunchOptions,
    recipe: GivenRecipe,
    *,
    data: GivenData | None,
    scale: str | None,
    name: str | None,
    until: int | None,
) -> LaunchResult:
    resolved = options.recipe(recipe, name, data, scale)
    return options.run(lambda _: validate(TrainRequest, {"recipe": resolved, "until": until}, "train"))


def run_distillation(
    options: LaunchOptions,
    recipe: GivenRecipe,
    teacher: str,
    *,
    data: GivenData | None,
    scale: str | None,
    name: str | None,
    until: int | None,
) -> LaunchResult:
    resolved = options.recipe(recipe, name, data, scale, teacher=teacher)
    return options.run(lambda registry: DistillRequest.of(registry, resolved, teacher, name, until))
