"""The user's code that a model answers with: the copy that its run keeps, and the package that an export carries."""

import ast
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from avdialog.config.carried import folder_of, has_module, is_carried, top_level
from avdialog.config.notebook import NotebookCode
from avdialog.config.plugins import files_of, files_of_notebook, name_in_notebook, plugin
from avdialog.config.settings import MODEL_CODE, Settings
from avdialog.config.source_files import LIBRARIES, fingerprint_of_file
from avdialog.config.value_id import MAIN
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.runs.run import KEPT_CODE, Run, changed_code, may_import
from avdialog.runs.run_records import RunRecord

log = logging.getLogger(__name__)

NOTEBOOK_FILE = f"{MAIN}.py"

Files = dict[str, bytes]  # their content, by their paths from the folder that they are imported from


def answering_code(settings: Settings) -> dict[str, str]:
    """The dotted paths of the user's plugins for the model and the dataset, by their settings."""
    code = {}
    for setting, path in settings.named_code().items():
        if setting.startswith((*MODEL_CODE, "dataset.")) and not path.startswith(LIBRARIES):
            code[setting] = path
    return code


def keep_code(settings: Settings, folder: Path) -> None:
    """Copy the code into a new run's folder, so that a later change to it does not reach an export."""
    paths = []
    for setting, path in answering_code(settings).items():
        obstacle = _why_not_alone(path)
        if is_carried(path):  # the run goes on from an export
            _write(_files_in(folder_of(top_level(path))), folder / top_level(path))
        elif not obstacle:
            paths.append(path)
        elif setting.startswith(MODEL_CODE):
            log.warning("This run cannot be exported. %s.", obstacle)
    shutil.rmtree(folder / KEPT_CODE, ignore_errors=True)  # of an earlier try
    _write(_current_files(paths), folder / KEPT_CODE)


def carry_code(run: Run, folder: Path) -> dict[str, str]:
    """Write the code that the run was trained with into its export. Give the new dotted paths, by their settings."""
    code = {}
    for setting, path in answering_code(run.settings).items():
        if is_carried(path):
            _write(_files_in(run.folder / top_level(path)), folder / top_level(path))
        else:
            code[setting] = path
    kept = run.folder / KEPT_CODE
    unkept = {setting: path for setting, path in code.items() if not _holds(kept, path)}
    unchanged = [path for setting, path in unkept.items() if _is_as_trained(run, setting, path)]
    files = _current_files(unchanged) | _files_in(kept)

    package = "code_" + fingerprint({name: content.hex() for name, content in files.items()})
    _write(files, folder / package)
    return {setting: f"{package}.{path}" for setting, path in code.items() if _holds(folder / package, path)}


def notebook_fingerprints(record: RunRecord, folder: Path) -> dict[str, str]:
    """The fingerprints of an export's plugins that came from a notebook, and are a file now."""
    fingerprints = {}
    for setting, path in record.settings.named_code().items():
        package, _, inner = path.partition(".")
        # An earlier format's fingerprint is of the definitions alone, wherever they stand.
        if is_carried(package) and top_level(inner) == MAIN and record.began_in_format >= 4:
            fingerprints[setting] = fingerprint_of_file(folder / package / NOTEBOOK_FILE, folder / package)
    return fingerprints


def _is_as_trained(run: Run, setting: str, path: str) -> bool:
    """Whether code that the run has no copy of can be taken as it is now. Refuses a model's that is known not to."""
    try:
        if not may_import(run, path):
            message = "The export will not hold %s, which is not known to be your own. Its users must have it."
            log.warning(f"{message} Unless it is installed, --trust-code adds it.", path)
            return False
        plugin(setting, path)
        if changed_code(run, {setting: path}):
            raise UserError(f"{path} has changed since, and must be put back as it was.")
        if obstacle := _why_not_alone(path):
            raise UserError(f"{obstacle}. Then train again: train.init_from={run.folder} starts from these weights.")
    except UserError as error:
        problem = f"{run.folder} has no copy of the code of {setting} that it was trained with. {error}"
        if setting.startswith(MODEL_CODE):
            raise UserError(problem) from error
        log.warning("The export will converse, but not read its dataset. %s", problem)
        return False
    if not run.record.code.get(setting):
        log.warning("%s does not record its code, so check that %s has not changed since.", run.folder, path)
    return True


def _why_not_alone(path: str) -> str:
    name = name_in_notebook(path)
    reason = name and NotebookCode([name]).why_not_alone()
    return f"{name} does not stand alone: {reason}" if reason else ""


def _holds(folder: Path, path: str) -> bool:
    """Whether a folder of code has what the dotted path names. Nothing is imported."""
    name = name_in_notebook(path)
    if not (name and has_module(folder, path)):
        return has_module(folder, path)
    statements = ast.parse((folder / NOTEBOOK_FILE).read_bytes()).body
    defined = [getattr(each, "name", None) for each in statements]
    assigned = [ast.unparse(each.targets[0]) for each in statements if isinstance(each, ast.Assign)]
    imported = [alias.asname or alias.name for each in statements for alias in getattr(each, "names", ())]
    return name in defined + assigned + imported


def _current_files(paths: Collection[str]) -> Files:
    places: dict[str, Path] = {}
    for path in paths:
        places |= files_of(path)
    names = [name for name in map(name_in_notebook, paths) if name]
    source = NotebookCode(names).source if names else ""
    files = {name: place.read_bytes() for name, place in (places | files_of_notebook(source)).items()}
    return files | {NOTEBOOK_FILE: source.encode()} if names else files


def _files_in(folder: Path | None) -> Files:
    if folder is None:
        return {}
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.py")}


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
