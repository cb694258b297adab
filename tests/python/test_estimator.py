"""Arrays from a trained model, and the scikit-learn estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import bert_hf
from bert_hf import InputError, TextClassifier
from tests.commands.test_evidence import CPU, about_topics

FRAME = about_topics(60)


def test_probabilities_and_features(tmp_path, encoder):
    model = bert_hf.classify(FRAME, model_name_or_path=encoder, output_dir=tmp_path, word_path=False, **CPU)
    texts = ["a film music", "", "the actor"]
    found, answers = model.predict_proba(texts), model.predict(texts)
    assert found.shape == (3, 3) and np.isnan(found[1]).all()
    for row, answer in zip(found[::2], answers[::2], strict=True):
        assert (model.labels[row.argmax()], row.max()) == (
            answer["prediction"],
            pytest.approx(answer["score"], abs=1e-5),
        )
    np.testing.assert_allclose(model.predict_proba(texts[0]), found[0], atol=1e-5)

    features, head = model.embed(pd.DataFrame({"text": texts[::2]})), model.model.classifier
    logits = features @ head.weight.detach().numpy().T + head.bias.detach().numpy()
    np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), found[::2], atol=1e-4)
    # So few rows leave the encoder frozen.
    np.testing.assert_allclose(bert_hf.load(encoder, use_cpu=True).embed(texts[::2]), features, atol=1e-4)
    with pytest.raises(InputError, match="Only a classifier gives a text's probabilities"):
        bert_hf.load(encoder).predict_proba(texts)


@pytest.mark.parametrize("classes", [["b", "B", "a"], [10, 9, -1], [2.0, 1.0, 0.0]])
def test_the_estimator_keeps_the_classes_as_they_were_given(encoder, classes):
    labels, estimator = np.array(classes * 20), TextClassifier(encoder, options=CPU)
    with pytest.raises(NotFittedError):
        estimator.predict(["a film"])
    fitted = clone(estimator).fit(FRAME["text"], labels)
    assert list(fitted.classes_) == sorted(classes) and (fitted.predict(FRAME["text"]) == labels).all()
    texts = ["", *FRAME["text"][:3]]
    np.testing.assert_allclose(fitted.predict_proba(texts)[0], 1 / 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(texts), fitted.predict_proba(texts))


def test_the_estimator_in_a_pipeline_and_in_cross_validation(encoder):
    steps = make_pipeline(FunctionTransformer(lambda frame: frame[["text"]]), TextClassifier(encoder, options=CPU))
    assert cross_val_score(steps, FRAME, FRAME["label"], cv=2).min() > 0.9
    flags = np.stack([FRAME["text"].str.contains(word) for word in ("music", "actor", "absent")], 1).astype(int)
    assert (cross_val_predict(steps, FRAME, flags, cv=2) == flags).mean() > 0.95
