"""What config.json says about the tokens that the model knows."""

from .folder import MODEL_CONFIG, Folder, Json

# Where composite models keep their language model, outermost first.
_TEXT_MODEL_KEYS = (
    *("thinker_config", "text_config", "llm_config", "language_config"),
    *("decoder", "text_encoder"),
)


def text_model_configs(config: Json) -> list[Json]:
    """config.json and the tables that lead to its text model, innermost first."""
    configs = [config]
    for key in _TEXT_MODEL_KEYS:
        if isinstance(configs[0].get(key), dict):
            configs.insert(0, configs[0][key])
    return configs


def embedding_rows(folder: Folder) -> int | None:
    for config in text_model_configs(folder.table(MODEL_CONFIG)):
        sizes = [config.get(key) for key in ("vocab_size", "padded_vocab_size")]
        if rows := [size for size in sizes if type(size) is int and size > 0]:
            return max(rows)
    return None


def token_ids(folder: Folder, role: str) -> list[int]:
    """The ids that the model gives a role such as "eos_token"."""
    for config in text_model_configs(folder.table(MODEL_CONFIG)):
        value = config.get(f"{role}_id")
        values = value if isinstance(value, list) else [value]
        if ids := [index for index in values if type(index) is int and index >= 0]:
            return ids
    return []
