"""A run's figures in MLflow, in a local folder. It needs the package mlflow or mlflow-skinny.

paceline train mlflow_logger.py --workers 2 --epochs 3 --out run
"""

import dataclasses
import functools
import os
from pathlib import Path

import image_classifier

os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # MLflow would rather have a database.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


def job(folder: Path = Path("mlruns"), lr: float = 0.1, rows: int = 2000):
    @functools.cache
    def tracking():
        """Every process makes the job, but only one calls its loggers. So the MLflow run starts at the first call."""
        import mlflow

        client = mlflow.MlflowClient(folder.absolute().as_uri())
        run = client.create_run("0").info.run_id
        client.log_param(run, "lr", lr)
        return client, run

    def to_mlflow(step, values):
        client, run = tracking()
        for name, value in values.items():
            client.log_metric(run, name, value, step=step)
        if "test_loss" in values:  # These come last.
            client.set_terminated(run)

    return dataclasses.replace(image_classifier.job(lr=lr, rows=rows), loggers=[to_mlflow])
