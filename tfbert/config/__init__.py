"""Settings. Each field is one flag of the command line and one key of a YAML config."""

from tfbert.config.inference import ExportSettings, InferenceSettings, InputSettings, MineSettings, QuantizeSettings
from tfbert.config.options import Settings, flag, option, reading_defaults
from tfbert.config.presets import PRESET_SHAPES, PRESETS
from tfbert.config.run import (
    BACKENDS,
    LAMB_VARIANTS,
    MODEL_CHOICES,
    MUON_FALLBACKS,
    BatchSettings,
    ComputeSettings,
    DataSettings,
    JobSettings,
    ModelSettings,
    OptimizerSettings,
    RunSettings,
    TrainSettings,
)
from tfbert.config.tasks import (
    ClassifySettings,
    CorpusSettings,
    EmbedSettings,
    PretrainSettings,
    QASettings,
    ReadingSettings,
    TableSettings,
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
    "TagSettings",
    "TrainSettings",
    "option",
]
