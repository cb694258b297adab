"""What a model is trained to do."""

from bert_hf.training.objectives.base import Joint, Objective, StateObjective
from bert_hf.training.objectives.labels import LabelLoss, TagLoss
from bert_hf.training.objectives.masked_tokens import MaskedTokenLoss
from bert_hf.training.objectives.next_sentence import NextSentenceLoss
from bert_hf.training.objectives.sample_losses import BagOfWordsLoss, TopicLoss, Topics
