"""Fitting a tagger's word path, whose terms are in model/word_tags.py, and weighing it against the encoder."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from bert_hf.data.splits import FOLDS, out_of_fold
from bert_hf.model import BertHFForTokenClassification
from bert_hf.tasks.tagging.sentences import Sentences
from bert_hf.tasks.word_weights import WordWeights, known_terms, term_columns

_MOST_WORDS_TIMES_TAGS = 3_000_000  # to learn from, so that a fit takes seconds
_USUAL = np.array([0.5, 1.0])  # the weights of the encoder and of the words, where no held-out rows can tell
_STIFFNESS = 4.0  # in nats, for moving a weight by 1 from there
_LEAST_WEIGHT = 0.05

Model = BertHFForTokenClassification


def _terms(model: Model, sentences: Sentences) -> np.ndarray:
    """[tokens, terms]: those of each token's word."""
    return sentences.tokenized.through(model, lambda words, _: words.terms().int()[words.of_token])


def _counted(model: Model, sentences: Sentences) -> np.ndarray:
    """The first token of each of the model's words that has a tag."""
    return np.flatnonzero(sentences.tokenized.through(model, lambda words, _: words.is_first) & sentences.is_counted)


def _features(found: np.ndarray, terms: np.ndarray) -> sparse.csr_array:
    cells = np.arange(len(found)).repeat(found.shape[1]), found.ravel()
    return term_columns(sparse.coo_array((np.ones(found.size, np.float32), cells), (len(found), 2**31)), terms)


def fit_words(model: Model, training: Sentences) -> WordWeights:
    """An SVM for each tag against the rest."""
    tags, tokens = model.config.num_labels, _counted(model, training)
    tokens = np.random.default_rng(0).permutation(tokens)[: _MOST_WORDS_TIMES_TAGS // tags]
    found, true = _terms(model, training)[tokens], training.token_tags[tokens]
    terms = known_terms(found, tags)
    weight, features = np.zeros((len(terms), tags), np.float32), _features(found, terms).astype(np.float64)
    for tag in range(tags) if len(terms) else ():
        if 0 < (has_it := true == tag).sum() < len(true):
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                svm = LinearSVC(C=0.05, fit_intercept=False, tol=0.1, dual=True, random_state=0).fit(features, has_it)
            weight[:, tag] = svm.coef_[0]
        else:  # as the SVM would give, about -1 for each word; or 1 if all words have this tag
            weight[:, tag] = (1 if has_it.all() else -1) / found.shape[1]
    return WordWeights(terms, weight)


@dataclass
class Mix:
    weights: np.ndarray  # of the model as it was, and of the new words
    logits: np.ndarray | None = None  # of the held-out tokens, decoded: each fold's by the other folds' weights


def likeliest_weights(parts: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Those that give the `true` tags the least cross-entropy. `parts` is [words, tags, 2]."""
    parts, words = parts.astype(np.float64), np.arange(len(true))

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs, away = log_softmax(parts @ weights, 1), weights - _USUAL
        slope = np.einsum("wt,wtp->p", np.exp(logs), parts) - parts[words, true].sum(0)
        return _STIFFNESS * away @ away - logs[words, true].sum(), 2 * _STIFFNESS * away + slope

    # The two parts are much alike, so the valley is narrow, and a loose tolerance would stop the search at its start.
    return minimize(cost, _USUAL, jac=True, bounds=[(0.1, None), (0, None)], tol=1e-12).x if len(true) else _USUAL


def weigh(model: Model, words: WordWeights, held_out: Sentences | None, encoder_logits: np.ndarray | None) -> Mix:
    if held_out is None:
        return Mix(_USUAL)
    own = held_out.tokenized.through(model, lambda found, logits: model.with_word_path(logits, found), encoder_logits)
    parts = np.stack([own, _features(_terms(model, held_out), words.terms) @ words.weight], -1)  # [tokens, tags, 2]
    is_counted = np.isin(np.arange(len(parts)), _counted(model, held_out))

    def decoded(logits: np.ndarray) -> np.ndarray:
        return held_out.tokenized.through(model, lambda found, given: found.decode(given, model.config), logits)

    without_words = held_out.answers(decoded(own))

    def best_weights(known: np.ndarray) -> np.ndarray:
        found = likeliest_weights(parts[known & is_counted], held_out.token_tags[known & is_counted])
        # A lower loss can come with a lower F1, since the words say O of every name that they have not seen.
        answers = held_out.answers(decoded(parts @ found)), without_words
        rows = np.unique(held_out.sentence_of_tokens[known])
        is_worse = len(rows) and held_out.main_score(answers[0], rows) < held_out.main_score(answers[1], rows)
        return np.array([1.0, 0.0]) if is_worse else np.where(found < _LEAST_WEIGHT, 0, found)

    folds = held_out.sentence_of_tokens * FOLDS // len(held_out.true)  # neighbours stay together: they share names
    logits = out_of_fold(folds, parts.shape[1], lambda known, held: parts[held] @ best_weights(known))
    return Mix(best_weights(np.ones(len(parts), bool)), decoded(logits))


@torch.no_grad()
def add_words(model: Model, words: WordWeights, mix: Mix) -> None:
    of_the_model, of_the_words = map(float, mix.weights)
    model.config.encoder_share *= of_the_model
    if model.words:  # from the tagger that this one started from
        model.words.weight.mul_(of_the_model)
    words.add_to(model, of_the_words)
