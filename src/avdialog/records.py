"""Stored records. Each is typed, carries its format's version, and is brought up to date as it is read."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from avdialog.errors import UserError
from avdialog.files.atomic import write_json
from avdialog.files.formats import check_stamp, stamp
from avdialog.files.text import read_own_json
from avdialog.migrate import up_to_date


class Record(BaseModel):
    """What a stored file says of a run, a checkpoint, an evaluation, a store or features."""

    format: ClassVar[str]  # its name in `VERSIONS`

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_own_json(path), path)

    @classmethod
    def parse(cls, content: Any, path: Path) -> Self:
        """The record in JSON that is, or lies inside, the file `path`."""
        check_stamp(content, cls.format, path)
        try:
            return cls.model_validate(up_to_date(content, path))
        except ValidationError as error:
            first = error.errors()[0]
            entry = ".".join(map(str, first["loc"]))
            raise UserError(f"{path} is damaged. {entry}: {first['msg']}.") from error

    def as_json(self) -> dict[str, Any]:
        return stamp(self.format) | self.model_dump(mode="json")

    def write(self, path: Path) -> None:
        write_json(path, self.as_json())
