"""Settings. Each field is one flag of the command line, one key of a YAML config and one keyword in Python."""

from tfbert.config.inference import (
    CompareSettings,
    EvaluateSettings,
    ExportSettings,
    ExportTarget,
    InferenceSettings,
    InputSettings,
    ModelOverrides,
    PredictSettings,
    SelectSettings,
)
from tfbert.config.options import Role, Settings, flag, option
from tfbert.config.reading import CorpusSettings, FormatSettings, ReadingSettings, TableSettings
from tfbert.config.run import (
    BACKENDS,
    LAMB_VARIANTS,
    MODEL_CHOICES,
    MUON_FALLBACKS,
    PRESET_SHAPES,
    PRESETS,
    BatchSettings,
    ComputeSettings,
    DataSettings,
    JobSettings,
    ModelSettings,
    OptimizerSettings,
    RunSettings,
    TrainSettings,
)
from tfbert.config.search import (
    EmbedSettings,
    IndexSettings,
    JudgementSettings,
    MineSettings,
    PairSettings,
    RerankSettings,
    SearchSettings,
)
from tfbert.config.serving import ServeSettings, SyncSettings
from tfbert.config.tasks import (
    ClassifySettings,
    PretrainSettings,
    QASettings,
    TagSettings,
    TeacherSettings,
)

__all__ = [
    "BatchSettings",
    "ClassifySettings",
    "EmbedSettings",
    "PretrainSettings",
    "QASettings",
    "ReadingSettings",
    "RerankSettings",
    "TagSettings",
    "TrainSettings",
    "option",
]
