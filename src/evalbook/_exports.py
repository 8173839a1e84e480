"""Every public name. Add sparingly: a program that follows the docs keeps working.

A break comes only where users gain, with its upgrade step in CHANGELOG.md.
"""

from evalbook.analysis.agreement import Agreement
from evalbook.analysis.audit import Audit, Sensitivity, Suspect
from evalbook.analysis.changes import Change
from evalbook.analysis.comparison import Comparison, Side
from evalbook.analysis.differences import Difference, Labels, Verdict
from evalbook.analysis.doubts import Doubt
from evalbook.analysis.duplicates import Duplicates
from evalbook.analysis.explanation import Explanation, Finding
from evalbook.analysis.history import History, Point
from evalbook.analysis.monitoring import Alarm, MonitoredMetric, Monitoring
from evalbook.analysis.optimization import Optimization
from evalbook.analysis.pairwise import Judgement, Pairwise
from evalbook.analysis.ranking import Effect, Entry, Ranking
from evalbook.analysis.summary import Metric, Summary, Unpriced
from evalbook.analysis.symptoms import Symptom
from evalbook.api.caching import cached, clear_cache
from evalbook.api.client import Client
from evalbook.api.comparing import check, compare
from evalbook.api.datasets import (
    Dataset,
    create_dataset,
    delete_dataset,
    get_dataset,
    list_datasets,
)
from evalbook.api.experiments import (
    Experiment,
    delete_experiment,
    get_experiment,
    get_experiment_info,
    get_experiment_runs,
    list_experiments,
    tag_experiment,
    update_experiment,
)
from evalbook.api.health import audit, history
from evalbook.api.importing import async_import_experiment, import_experiment
from evalbook.api.labels import add_evaluation, agreement
from evalbook.api.monitoring import async_monitor, monitor
from evalbook.api.optimizing import async_optimize, optimize
from evalbook.api.pairwise import pairwise
from evalbook.api.ranking import Sweep, get_sweep, rank
from evalbook.api.running import (
    async_evaluate_experiment,
    async_resume_experiment,
    async_run_experiment,
    evaluate_experiment,
    resume_experiment,
    run_experiment,
)
from evalbook.api.sweeps import async_sweep, sweep
from evalbook.api.trace_scores import async_evaluate_traces, evaluate_traces
from evalbook.api.traces import delete_traces, get_sessions, get_trace, get_traces, list_projects
from evalbook.attachments import Attachment
from evalbook.binding.evaluator import Evaluator, as_evaluator
from evalbook.conversations.simulation import simulate
from evalbook.datasets.curation import DatasetDiff
from evalbook.engine.harness import harness
from evalbook.errors import (
    CheckFailed,
    DataError,
    EvalbookError,
    NotFoundError,
    StoreError,
    UsageError,
)
from evalbook.records import (
    Document,
    EvaluationResult,
    EvaluationRun,
    Example,
    ExperimentInfo,
    ExperimentStatus,
    GitState,
    Kind,
    Run,
    RunStatus,
    Span,
    ToolCall,
    Trace,
    Usage,
)
from evalbook.rows.experiments import Candidate, Direction
from evalbook.tracing.task_trace import TaskTrace

__all__ = [
    "Agreement",
    "Alarm",
    "Attachment",
    "Audit",
    "Candidate",
    "Change",
    "CheckFailed",
    "Client",
    "Comparison",
    "DataError",
    "Dataset",
    "DatasetDiff",
    "Difference",
    "Direction",
    "Document",
    "Doubt",
    "Duplicates",
    "Effect",
    "Entry",
    "EvalbookError",
    "EvaluationResult",
    "EvaluationRun",
    "Evaluator",
    "Example",
    "Experiment",
    "ExperimentInfo",
    "ExperimentStatus",
    "Explanation",
    "Finding",
    "GitState",
    "History",
    "Judgement",
    "Kind",
    "Labels",
    "Metric",
    "MonitoredMetric",
    "Monitoring",
    "NotFoundError",
    "Optimization",
    "Pairwise",
    "Point",
    "Ranking",
    "Run",
    "RunStatus",
    "Sensitivity",
    "Side",
    "Span",
    "StoreError",
    "Summary",
    "Suspect",
    "Sweep",
    "Symptom",
    "TaskTrace",
    "ToolCall",
    "Trace",
    "Unpriced",
    "Usage",
    "UsageError",
    "Verdict",
    "add_evaluation",
    "agreement",
    "as_evaluator",
    "async_evaluate_experiment",
    "async_evaluate_traces",
    "async_import_experiment",
    "async_monitor",
    "async_optimize",
    "async_resume_experiment",
    "async_run_experiment",
    "async_sweep",
    "audit",
    "cached",
    "check",
    "clear_cache",
    "compare",
    "create_dataset",
    "delete_dataset",
    "delete_experiment",
    "delete_traces",
    "evaluate_experiment",
    "evaluate_traces",
    "get_dataset",
    "get_experiment",
    "get_experiment_info",
    "get_experiment_runs",
    "get_sessions",
    "get_sweep",
    "get_trace",
    "get_traces",
    "harness",
    "history",
    "import_experiment",
    "list_datasets",
    "list_experiments",
    "list_projects",
    "monitor",
    "optimize",
    "pairwise",
    "rank",
    "resume_experiment",
    "run_experiment",
    "simulate",
    "sweep",
    "tag_experiment",
    "update_experiment",
]
