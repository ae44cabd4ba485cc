"""The page in headless Chromium."""

import pytest

import tfbert
from tests.browser import chromium, find
from tests.jobs import wait_until
from tests.server.clients import ask, predictions

HOSTILE = "<img src=x onerror=alert(1)></p><script>alert(2)</script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as chrome:
        yield chrome


def press(browser):
    find(browser, "#ask")[0].click()
    wait_until(lambda: find(browser, "#ask:enabled"))


def show(browser, url, **texts):
    browser.get(url)
    wait_until(lambda: find(browser, "textarea"))
    for name, text in texts.items():  # The driver cannot type emoji.
        browser.execute_script("arguments[0].value = arguments[1]", find(browser, f"[name={name}]")[0], text)
    press(browser)
    assert not find(browser, ".error, img, #answer script")
    assert browser.get_log("browser") == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(name.startswith(url) for name in loaded)


def bars(browser):
    return [[part.text for part in find(bar, "span")] for bar in find(browser, ".bar")]


def test_classes_have_bars(browser, served):
    show(browser, served("classify"), text="ga ba ba ba")
    [answer] = predictions(served("classify"), ["ga ba ba ba"])
    assert bars(browser)[0] == ["good", f"{answer['score']:.1%}"]
    share = find(browser, ".fill")[0].rect["width"] / find(browser, ".track")[0].rect["width"]
    assert share == pytest.approx(answer["score"], abs=0.01)
    show(browser, served("classify"), text="ba " * 99)
    assert "did not read all" in find(browser, ".note")[0].text


def test_entities_and_answers_are_marked_in_a_text_that_stays_text(browser, served):
    text = f"😀😀 ga bax be ga {HOSTILE}"
    show(browser, served("tag"), text=text)
    [answer] = predictions(served("tag"), [text])
    assert [mark.text for mark in find(browser, "mark")] == [f"{one}NAME" for one in answer["text"][: answer["count"]]]
    assert "bax be" in answer["text"]
    assert find(browser, ".text")[0].text.replace("NAME", "") == text
    show(browser, served("qa"), question="bi bo", context="É ga BÁ be ga")
    assert [mark.text for mark in find(browser, "mark")] == ["BÁ beanswer"]


def test_documents_are_ranked(browser, served):
    texts = [HOSTILE, "ba be bu bu bu", "ga"]
    ranks = ask(served("rerank"), "/rerank", {"query": "ba be", "texts": texts}).content
    show(browser, served("rerank"), query="ba be", documents="\n\n".join(texts))
    assert bars(browser) == [[texts[one["index"]], f"{one['score']:.3f}"] for one in ranks]
    show(browser, served("embed"), query="ga", documents="\n".join(texts))
    assert (bars(browser)[0], len(bars(browser))) == (["ga", "1.000"], 3)


def test_it_asks_for_the_key(browser, exported, monkeypatch):
    monkeypatch.setenv("TFBERT_API_KEY", "s3same")
    with tfbert.serve(exported("classify"), port=0, name="<b>toy") as url:
        browser.get(url)
        wait_until(lambda: find(browser, ".error"))
        find(browser, "#key")[0].send_keys("s3same")
        press(browser)
        find(browser, "textarea")[0].send_keys("be be be")
        press(browser)
        assert (find(browser, "h1")[0].text, bars(browser)[0][0]) == ("<b>toy", "bad")
        browser.get_log("browser")  # It has the 401.
