import pytest

from tunekit.basics.secrets import masked, masked_source, masked_uri


@pytest.mark.parametrize("name", ["password", "db.password", "hf_token", "apiKey", "WANDB_API_KEY", "client-secret"])
def test_a_param_named_like_a_secret_is_masked(name):
    assert masked({name: "value"}) == {name: "***"}


@pytest.mark.parametrize("name", ["tokenizer", "max_tokens", "pad_token", "token_dropout", "key", "sort_key"])
def test_the_vocabulary_of_models_is_not(name):
    assert masked({name: "value"}) == {name: "value"}


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://me:p@ss@db:5432/x", "postgresql://me:***@db:5432/x"),
        (f"https://{'t' * 30}@host/repo", "https://***@host/repo"),
        ("https://host/data?v=1&X-Amz-Signature=abc&b=2", "https://host/data?v=1&X-Amz-Signature=***&b=2"),
        (f"abfss://{'container' * 3}@account/x", f"abfss://{'container' * 3}@account/x"),
        ("abfss://container:key@account/x", "abfss://container:***@account/x"),
        ("postgresql://me:ab/cd+ef@db/x", "postgresql://me:***@db/x"),
        ("http://host:5000/a@b", "http://host:5000/a@b"),
        ("http://[::1]:5000/a@b", "http://[::1]:5000/a@b"),
    ],
)
def test_credentials_in_a_uri_are_masked(uri, shown):
    assert masked_uri(uri) == shown


def test_an_experiment_file_keeps_all_but_its_secrets():
    text = "space: {password: 'a b', lr: 0.1}\ncommand: run --api-key=abc\n"
    assert masked_source(text, ()) == "space: {password: ***, lr: 0.1}\ncommand: run --api-key=***\n"
