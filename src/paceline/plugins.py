"""What another package needs to add a job. See docs/new-jobs.md."""

from paceline.config import kinds
from paceline.config.options import Scope, setting
from paceline.models.rows.autograd import Inputs
from paceline.models.rows.embedding_job import EmbeddingJob, Shape
from paceline.models.rows.settings import EmbeddingSettings

__all__ = ["EmbeddingJob", "EmbeddingSettings", "Inputs", "Scope", "Shape", "kinds", "setting"]
