"""A model that only duo-scale can run: a plug-in's, whose code the export holds, or one with blocks."""

import shlex
from collections.abc import Sequence
from typing import Any

from duo_scale.config.choice import Choice, shortened
from duo_scale.config.secrets import is_reference
from duo_scale.errors import UserError
from duo_scale.markdown import escape
from duo_scale.models.parameters import WeightStream
from duo_scale.recipes.notebook import defined_among, is_from_notebook
from duo_scale.recipes.plugins import code_of, components_in
from duo_scale.registry.plugins import PluginCode, folder_of
from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import Run
from duo_scale.storage.store import Store
from duo_scale.tools.convert.examples import (
    IMPORT_COMMAND,
    distillation_advice,
    example_text,
    with_duo_scale,
    with_transformers,
)
from duo_scale.tools.convert.hub import CODE, PLUGIN_MODEL_TYPE, WEIGHTS
from duo_scale.tools.convert.kinds.base import ExportKind, backbone_file
from duo_scale.tools.convert.layout import Files, FileStream
from duo_scale.tools.convert.requirements import requirements_of
from duo_scale.tools.convert.source_model import source_of
from duo_scale.version import source_version

# The hashes are in the code and not only in config.json, so that pinning the code's revision pins them too.
_CODE = '''"""A model exported by duo-scale, for transformers. Any code of its own is in `plugins`."""

from duo_scale.tools.convert import plugin_model


class DuoScaleConfig(plugin_model.PluginConfig):
    pass


class DuoScaleFor{kind}(plugin_model.PluginFor{kind}):
    config_class = DuoScaleConfig
    # Each is run only if its code has the SHA-256 in its name.
    plugins = {plugins!r}
'''


class PluginExport(ExportKind):
    """The weights under the network's own names, and the root's copy of each plug-in, which is not run."""

    def __init__(self, run: Run, root: Store, plugins: Sequence[str] = ()) -> None:
        super().__init__(run, root, plugins)
        record = run.record
        self._code: dict[str, PluginCode] = {}
        choices = {}
        for key in ("objective", "model"):
            choice: Choice = getattr(record.recipe, key)
            if choice.plugin and is_from_notebook(choice.plugin):
                ref = _file_with(choice.plugin, plugins)
                self._code[ref] = code_of(ref)
                choices[key] = choice.model_copy(update={"plugin": ref})
            elif choice.plugin:
                self._code[choice.plugin] = PluginCode.read(root, choice.plugin)
        self.record = record.model_copy(update={"recipe": record.recipe.model_copy(update=choices)})

    @staticmethod
    def suits(record: RunRecord) -> bool:
        return bool(record.recipe.objective.plugin or record.recipe.model.plugin or record.method.block)

    def files(self, weights: WeightStream) -> FileStream:
        yield WEIGHTS, backbone_file(dict(weights))
        yield CODE, _CODE.format(kind=self.auto_kind, plugins=tuple(self._code)).encode()
        files: Files = {}
        for code in self._code.values():
            files |= code.stored_files()
        yield from files.items()

    def config(self) -> dict[str, Any]:
        method = self.record.method
        config = self.remote_code_keys() | {
            "model_type": PLUGIN_MODEL_TYPE,
            "vocab_size": self.vocabulary,
            # A method is told this id even if it has no mask token.
            "mask_id": self.record.tokenizer.mask,
            "model_length": self.record.recipe.data.length,
        }
        if method.block:
            config["blocks"] = {"size": method.block, "steps": method.usual_steps}
        return config

    def describe_network(self) -> str:
        network = self.record.recipe.model
        # Its other settings might name someone's folders.
        numbers = [f"{key} {value}" for key, value in network.settings.items() if type(value) in (int, float)]
        return f"{network.kind} ({', '.join(numbers)})" if numbers else network.kind

    def usage(self) -> str:
        listed = [f"- {escape(ref.partition('@')[0])}, in `{folder_of(ref)}`" for ref in sorted(self._code)]
        own_code = [
            "The folder holds this model's own code. Loading the model runs that code, so read it first:",
            "\n".join(listed),
        ]
        parts = [
            *(own_code if listed else []),
            *self._installation(),
            with_transformers(self.record, example_text(self.tokenizer), self.auto_kind),
        ]
        with_seed = "With `seed=`, `generate` draws what `duo-scale sample --seed` does."
        if source_of(self.record.recipe.model):
            # `import` does not take it.
            parts += [with_seed, *distillation_advice(self.record)]
        else:
            parts += [
                f"{with_seed} To use the commands:",
                with_duo_scale(self.record, self._import_command()),
            ]
        return "\n\n".join(parts)

    def _installation(self) -> list[str]:
        network = self.record.recipe.model
        has_adapters = source_of(network) and network.settings.get("lora")
        pins, unknown = requirements_of(self._code.values(), ["peft"] if has_adapters else [])
        parts = [
            "Install duo-scale and these libraries. DUO_SCALE stands for its checkout, its wheel or "
            f"`git+URL`, at version {source_version()} or later. The versions are those that the export was "
            "made with.",
            f"```sh\n{shlex.join(['pip', 'install', 'DUO_SCALE', *pins])}\n```",
        ]
        if unknown:
            parts.append(
                f"The code also imports {escape(', '.join(unknown))}, which was not found in an installed "
                "package when it was exported."
            )
        recipe = self.record.recipe
        values = [*recipe.objective.settings.values(), *recipe.model.settings.values()]
        if variables := sorted({value.removeprefix("env:") for value in values if is_reference(value)}):
            parts.append(f"Its settings need these environment variables: {escape(', '.join(variables))}.")
        return parts

    def _import_command(self) -> str:
        """Returns the command that names each plug-in as before: as a file, a package or a submodule."""
        options = []
        paths = []
        for ref, code in sorted(self._code.items()):
            folder = f"FOLDER/{folder_of(ref)}"
            name = ref.partition("@")[0]
            if "/" not in min(code.files):
                options.append(f"--plugin {folder}/*.py")
            elif "." in name:
                paths.append(folder)
                options.append(f"--plugin {shlex.quote(name)}")
            else:
                options.append(f"--plugin {folder}/{shlex.quote(name)}")
        environment = [f"PYTHONPATH={':'.join(paths)}"] if paths else []
        return " \\\n  ".join([*environment, IMPORT_COMMAND, *options])


def _file_with(notebook_ref: str, plugins: Sequence[str]) -> str:
    """Returns the one of these plug-ins into which a notebook's component has been copied, unchanged."""
    for ref in plugins:
        if defined_among(notebook_ref, components_in(ref)):
            return ref
    problem = (
        "the plug-ins that were named do not define it in the same way"
        if plugins
        else "an export needs a file"
    )
    raise UserError(
        f"{shortened(notebook_ref)} was defined in a notebook or a script, and {problem}. Copy its "
        "definition with its imports, unchanged, into a .py file, and name that with --plugin. The root's "
        f"{folder_of(notebook_ref)} shows what it was"
    )
