"""sentence-transformers loads an output with all of its modules."""

import numpy as np
import pytest
import sentence_transformers as st
import transformers as hf

import anyquant as aq
from tiny_models import write_language_model

pytestmark = pytest.mark.needs("torch", "transformers", "sentence_transformers")


@pytest.mark.parametrize("include", [[], ["word_embeddings"]])
def test_an_output_encodes_as_its_source_does(tmp_path, include):
    bert = write_language_model(tmp_path / "bert", "bert", hf.AutoModel, pad_token_id=0)
    tokenizer = hf.AutoTokenizer.from_pretrained(bert, pad_token="<end>")
    tokenizer.save_pretrained(bert)
    source = st.SentenceTransformer(str(bert), model_kwargs={"dtype": "float32"})
    modules = st.sentence_transformer.modules
    source.extend([modules.Dense(32, 8), modules.Normalize()])
    source.save(str(tmp_path / "source"), create_model_card=False)
    aq.quantize_checkpoint(tmp_path / "source", tmp_path / "out", "int8-row", include=include)
    texts = ["w1 w2 w3", "w9 w4"]
    found = st.SentenceTransformer(str(tmp_path / "out")).encode(texts)
    np.testing.assert_allclose(found, source.encode(texts), atol=0.02)
