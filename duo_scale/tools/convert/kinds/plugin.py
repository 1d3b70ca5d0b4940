"""A model whose method or network is a plug-in's. The export holds that code, and duo-scale runs it."""

import shlex
from collections.abc import Sequence
from typing import Any

from duo_scale.config.choice import Choice, shortened
from duo_scale.config.secrets import is_reference
from duo_scale.errors import UserError
from duo_scale.markdown import escape
from duo_scale.methods.base import Method
from duo_scale.models.network import Architecture
from duo_scale.recipes.components import class_of
from duo_scale.recipes.plugins import code_of, components_in
from duo_scale.registry.plugins import PluginCode, folder_of
from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import Run
from duo_scale.storage.store import Store
from duo_scale.tools.convert.examples import IMPORT_COMMAND, example_text, with_duo_scale, with_transformers
from duo_scale.tools.convert.hub import CODE, WEIGHTS
from duo_scale.tools.convert.kinds.base import ExportKind, backbone_file
from duo_scale.tools.convert.layout import Files, Weights
from duo_scale.tools.convert.requirements import requirements_of
from duo_scale.version import source_version

# The hashes are in the code and not only in config.json, so that pinning the code's revision pins them too.
_CODE = '''"""A model exported by duo-scale, for transformers. Its own code is in the folder `plugins`."""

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
        for key, role in (("objective", Method), ("model", Architecture)):
            choice: Choice = getattr(record.recipe, key)
            if not (ref := choice.plugin):
                continue
            code = PluginCode.read(root, ref)
            if not any(name.endswith(".py") for name in code.files):
                ref = _file_with(role, choice, plugins)
                code = code_of(ref)
            self._code[ref] = code
            choices[key] = choice.model_copy(update={"plugin": ref})
        self.record = record.model_copy(update={"recipe": record.recipe.model_copy(update=choices)})

    @staticmethod
    def suits(record: RunRecord) -> bool:
        return bool(record.recipe.objective.plugin or record.recipe.model.plugin)

    def files(self, weights: Weights) -> Files:
        classes = _CODE.format(kind=self.auto_kind, plugins=tuple(self._code))
        files = {WEIGHTS: backbone_file(weights), CODE: classes.encode()}
        for code in self._code.values():
            files |= code.stored_files()
        return files

    def config(self) -> dict[str, Any]:
        return self.remote_code_keys() | {
            "model_type": "duo_scale_plugin",
            "vocab_size": self.vocabulary,
            # A method is told this id even if it has no mask token.
            "mask_id": self.record.tokenizer.mask,
            "model_length": self.record.recipe.data.length,
        }

    def describe_network(self) -> str:
        network = self.record.recipe.model
        # Its other settings might name someone's folders.
        numbers = [f"{key} {value}" for key, value in network.settings.items() if type(value) in (int, float)]
        return f"{network.kind} ({', '.join(numbers)})" if numbers else network.kind

    def usage(self) -> str:
        listed = [f"- {escape(ref.partition('@')[0])}, in `{folder_of(ref)}`" for ref in sorted(self._code)]
        parts = [
            "The folder holds this model's own code. Loading the model runs that code, so read it first:",
            "\n".join(listed),
            *self._installation(),
            with_transformers(self.record, example_text(self.tokenizer)),
            "With `seed=`, `generate` draws what `duo-scale sample --seed` does. To use the commands:",
            with_duo_scale(self.record, self._import_command()),
        ]
        return "\n\n".join(parts)

    def _installation(self) -> list[str]:
        pins, unknown = requirements_of(self._code.values())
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


def _file_with(role: Any, choice: Choice, plugins: Sequence[str]) -> str:
    """Returns the one of these plug-ins to which a component has been moved from its notebook, unchanged."""
    assert choice.plugin is not None
    if plugins:
        # This refuses a definition that differs from the one that was trained.
        defined = class_of(role, choice)
        for ref in plugins:
            if defined in components_in(ref):
                return ref
    raise UserError(
        f"{shortened(choice.plugin)} was defined in a notebook or a script, and an export needs a file. Copy "
        f"its definition with its imports, unchanged, into a .py file, and name that with --plugin. The "
        f"root's {folder_of(choice.plugin)} shows what it was"
    )
