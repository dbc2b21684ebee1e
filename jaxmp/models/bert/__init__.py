from jaxmp.models.bert.model import BERT, BERTConfig

__all__ = ["BERT", "BERTConfig"]
