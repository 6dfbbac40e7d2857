"""What a run leaves for people beside its model: the cause of a failure, TensorBoard's files, and its report."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from paceline.cluster.process import described
from paceline.config.schema import Settings
from paceline.errors import Stopped
from paceline.reports.run import Run
from paceline.reports.sections import page_of
from paceline.reports.tensorboard import TensorBoardWriter
from paceline.trainer.folder import RunFolder
from paceline.trainer.trainer import Observer


class Recording:
    """Made before training starts, so that a missing extra is refused then."""

    def __init__(
        self, settings: Settings, folder: RunFolder, observe: Observer, of_job: Observer | None = None
    ) -> None:
        self._folder, self._observe, self._of_job = folder, observe, of_job
        self._board = TensorBoardWriter(folder.path / "tensorboard") if settings.tensorboard else None

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        if self._board is not None:
            self._board.observe(kind, details)
        if self._of_job is not None:
            self._of_job(kind, details)
        self._observe(kind, details)

    def of(self, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Run `work`, and return its summary. Write the report however it ends, unless it is cut off at once."""
        with suppress(OSError):
            self._folder.report.unlink()  # It tells of an earlier command.
        try:
            summary = work()
            if self._board is not None:
                self._board.add("test", summary["steps"], summary["test"])
            if self._of_job is not None:
                self._of_job("summary", summary)
        except Exception as error:
            self._note_failure(error)
            self._write_report()
            raise
        finally:
            if self._board is not None:
                self._board.close()
        self._write_report()
        return summary

    def _note_failure(self, error: Exception) -> None:
        with suppress(OSError):  # A full disk may be the very cause.
            ending = [each["event"] for each in self._folder.events()[-1:]]
            if not isinstance(error, Stopped) and ending != ["error"]:
                self._folder.record_event("error", message=described(error)["message"])

    def _write_report(self) -> None:
        try:
            page_of([Run.read(self._folder.path, has_ended=True)]).save(self._folder.report)
        except Exception as error:  # The model is saved, and matters more than its pictures.
            self._observe("notice", {"text": f"Warning: {self._folder.report} could not be written: {error}"})
