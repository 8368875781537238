"""Names and columns of the word features.

A feature matrix is float32, indexed [word, feature], with NaN for a missing value.
"""

import numpy as np

from phonoprint.arrays import Float32Array

# The names are rule-file syntax and their order is the wire format, so new features go last. The
# descriptions are comments in a model's stored rules, and thus part of its version.
FEATURE_DESCRIPTIONS = {
    "recognizer": "the recognizer's confidence of the word, or else of the utterance",
    "recognizer_odds": "recognizer, as log-odds",
    "lsr": "log-likelihood per frame, minus the phone loop's",
    "lsr_total": "lsr, summed over frames",
    "lsr_for_word": "lsr, minus this word's training offset",
    "likelihood": "log-likelihood per frame",
    "sas": "alignment score against the phone loop",
    "rsr": "phones per second in the utterance, minus the local rate",
    "streams": "number of phone streams that cover the word",
    "match": "mean score of the word's phones over all streams",
    "match_total": "match, summed over phones",
    "match_worst": "minimum margin of a phone against its best competitor",
    "squeezed": "fraction of the word's phones that last 30 ms or less",
    "silence": "mean silence probability in the word",
    "silence_before": "mean silence probability in the preceding 0.1 s",
    "match_path": "match, summed over frames",
    "match_for_word": "match, minus this word's training offset",
    "length": "log of the phone count",
    "pace": "log of frames per phone",
    "stretch": "log of the ratio of the duration to the expected duration",
    "pause": "log of frames since the previous word",
    "unknown": "1 if the word is not in the lexicon",
    "prior": "log-odds that this word was correct in training, minus that of all words",
    "frequency": "unigram log-probability in general English",
    "fit_before": "trigram log-probability in general English",
    "fit_after": "the next word's trigram log-probability, minus its unigram log-probability",
    "recognizer_before": "recognizer, of the previous word",
    "recognizer_after": "recognizer, of the next word",
    "recognizer_around": "recognizer, averaged over the utterance",
    "lsr_before": "lsr, of the previous word",
    "lsr_after": "lsr, of the next word",
    "lsr_around": "lsr, averaged over the utterance",
    "match_before": "match, of the previous word",
    "match_after": "match, of the next word",
    "match_around": "match, averaged over the utterance",
    "domain": "log speaker counts of the word's in-domain N-grams, summed",
    "domain_unigram": "log speaker count of the word",
    "domain_bigram": "log speaker counts of its two bigrams, summed",
    "domain_trigram": "maximum log speaker count of its three trigrams",
    "domain_fit": "maximum of the forward and backward in-domain trigram log-probabilities",
    "prior_in_context": "log-odds that this word was correct in training, in these trigrams",
    "domain_before": "domain, of the previous word",
    "domain_after": "domain, of the next word",
    "domain_around": "domain, averaged over the utterance",
    "prior_in_context_before": "prior_in_context, of the previous word",
    "prior_in_context_after": "prior_in_context, of the next word",
    "prior_in_context_around": "prior_in_context, averaged over the utterance",
    "word_count": "log of the number of words in the utterance",
    "characters": "log of the word's character count",
    "symbol": "1 if the word is a number or a letter",
    "pause_after": "log of frames until the next word",
    "repetition": "consecutive occurrences of a phrase that contains the word",
    "no_speech": "the utterance's no_speech_prob",
    "compression": "the utterance's compression_ratio",
    "phrase": "the utterance's confidence, if the word has its own too",
    "agreement": "fraction of the utterance's alternatives that contain the word",
    "speech": "seconds of non-silence phones within 0.2 s of the word",
    "spotted": "1 if the words cover at most 40% of the utterance's speech, else missing",
}
FEATURE_NAMES = tuple(FEATURE_DESCRIPTIONS)
FEATURE_COLUMNS = {name: column for column, name in enumerate(FEATURE_NAMES)}
FEATURE_ROW = np.dtype([(name, np.float32) for name in FEATURE_NAMES])  # one row of the matrix


def decode_features(data: bytes, word_count: int) -> Float32Array:
    """Invert `tobytes`. The last features are missing in rows that an older release wrote."""
    features = np.full((word_count, len(FEATURE_NAMES)), np.nan, np.float32)
    if word_count:
        rows = np.frombuffer(data, np.float32).reshape(word_count, -1)
        features[:, : rows.shape[1]] = rows
    return features


def to_kernel_layout(features: Float32Array) -> Float32Array:
    """Return `features` as a writable C-contiguous float32 matrix, the one compiled signature.

    Raises ValueError unless it has one column per feature.
    """
    if features.ndim != 2 or features.shape[1] != len(FEATURE_NAMES):
        raise ValueError(
            f"features must have shape (words, {len(FEATURE_NAMES)}), got {features.shape}"
        )
    matrix = np.ascontiguousarray(features, np.float32)
    return matrix if matrix.flags.writeable else matrix.copy()
