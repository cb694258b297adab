"""What a model is trained to do. Each objective is a module in a file of its own."""

from bert_hf.training.objectives.base import Joint, Objective, StateObjective
from bert_hf.training.objectives.labels import LabelLoss
from bert_hf.training.objectives.masked_tokens import MaskedTokenLoss
from bert_hf.training.objectives.next_sentence import NextSentenceLoss
from bert_hf.training.objectives.sample_losses import BagOfWordsLoss, TopicLoss, Topics
from bert_hf.training.objectives.tags import TagLoss
