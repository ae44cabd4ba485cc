"""How a model embeds queries and documents: as its folder says, unless flags overrule that."""

from tfbert.config import EmbedSettings, InferenceSettings
from tfbert.modeling import ModelFolder
from tfbert.modeling.sentence_modules import SentenceModules


def modules_of(folder: ModelFolder | None, settings: EmbedSettings) -> SentenceModules:
    """Its vectors have length 1, and it has a prompt named query and one named document."""
    modules = folder.modules if folder else SentenceModules()
    flags = {name: value for name in ("pooling", "dimensions") if (value := getattr(settings, name)) is not None}
    if folder:
        modules = modules.overruled_by(
            InferenceSettings(normalize=True, **flags), folder.name, folder.config.hidden_size
        )
    else:
        modules = modules._replace(poolings=(settings.pooling or "mean",), steps=(None,))
    given = {"query": settings.query_prompt, "document": settings.document_prompt}
    prompts = {role: modules.as_role(role).default_prompt if text is None else text for role, text in given.items()}
    return modules._replace(prompts={**modules.prompts, **prompts})


def usual_length(modules: SentenceModules, folder: ModelFolder) -> int:
    own = modules.max_length or folder.content.get("tfbert_max_length", folder.config.max_length)
    return min(own, folder.config.max_length)
