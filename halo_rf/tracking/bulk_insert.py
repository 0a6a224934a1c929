"""Insert finished runs in one transaction, through MLflow's ORM classes.

MLflow has no bulk API, and its client takes about 25 ms per run: 3 s for the 127 subsets of `efs`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4


@dataclass(frozen=True)
class ChildRun:
    """The data of a nested run: a subset, a trial or a compared model."""

    name: str
    params: Mapping[str, Any]
    metrics: Mapping[str, Any]
    tags: Mapping[str, str] = field(default_factory=dict)


def insert_runs(database_uri: str, parent_id: str, runs: Sequence[ChildRun], end_time: int) -> None:
    """Insert finished `runs` with the experiment and dataset of `parent_id`, 1 ms apart.

    Their names, keys and values must already be valid for MLflow.
    """
    from mlflow.store.tracking.dbmodels import models
    from sqlalchemy import create_engine, insert
    from sqlalchemy.orm import Session
    from sqlalchemy.pool import NullPool

    engine = create_engine(database_uri, poolclass=NullPool, connect_args={"timeout": 60})
    with Session(engine) as session, session.begin():
        experiment = session.get_one(models.SqlRun, parent_id).experiment
        inputs = session.query(models.SqlInput).filter_by(
            source_type="DATASET", destination_id=parent_id
        )
        dataset_id = inputs.one().source_id
        records: dict[Any, list[dict[str, Any]]] = {}

        def add_record(model: Any, **values: Any) -> None:
            records.setdefault(model, []).append(values)

        for timestamp, run in enumerate(runs, start=end_time - len(runs)):
            run_id = uuid4().hex
            add_record(
                models.SqlRun,
                run_uuid=run_id,
                experiment_id=experiment.experiment_id,
                name=run.name,
                artifact_uri=f"{experiment.artifact_location}/{run_id}/artifacts",
                status="FINISHED",
                start_time=timestamp,
                end_time=timestamp,
                lifecycle_stage="active",
                source_type="UNKNOWN",
                user_id="unknown",
            )
            for key, text in {**run.tags, "mlflow.runName": run.name}.items():
                add_record(models.SqlTag, run_uuid=run_id, key=key, value=text)
            for key, text in run.params.items():
                add_record(models.SqlParam, run_uuid=run_id, key=key, value=text)
            for key, value in run.metrics.items():
                for model in models.SqlMetric, models.SqlLatestMetric:
                    add_record(model, run_uuid=run_id, key=key, value=value, timestamp=timestamp)
            add_record(
                models.SqlInput,
                input_uuid=uuid4().hex,
                source_type="DATASET",
                source_id=dataset_id,
                destination_type="RUN",
                destination_id=run_id,
            )
        for model, values in records.items():
            session.execute(insert(model), values)
