"""The dashboard and the page of `inspect`, in a real browser. KVTRIE_SCREENSHOTS names a folder."""

import os
import shutil
from pathlib import Path

import pytest
from harness import prose, run, wait_until
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from serving import ARCHIVE, conversation, dashboard_target, supervising, with_last

HOSTILE = "</pre></a><img src=x onerror=\"document.title='hacked'\"> 日本語"


@pytest.fixture
def browser(monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    # geckodriver wants the program itself, which conda-forge keeps beside a launcher.
    options.binary_location = str(Path(shutil.which("firefox")).parent / "FirefoxApp/firefox")
    with webdriver.Firefox(
        options, webdriver.FirefoxService(shutil.which("geckodriver"))
    ) as driver:
        driver.set_window_size(1280, 900)
        yield driver


def look_at(browser, name):
    """Returns the page's text, once it is known to fit its window and to have run nothing."""
    assert not browser.find_elements(By.CSS_SELECTOR, "img, script") and browser.title == ARCHIVE
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    if folder := os.environ.get("KVTRIE_SCREENSHOTS"):
        browser.save_full_page_screenshot(f"{folder}/{name}.png")
    return browser.find_element(By.TAG_NAME, "body").text


def test_a_chat_is_found_and_read(tiny, browser):
    chats = [conversation(1, turns=2), with_last(conversation(2), HOSTILE)]
    for hour in (1, 2):
        clock = {"role": "system", "content": f"It is {hour} o'clock. {prose(0, 500)}"}
        chats.append([clock, {"role": "user", "content": "What is the time?"}])
    with supervising(tiny("llama"), "--dashboard", "--save-idle", "0") as proxy:
        for saves, chat in enumerate(chats):
            proxy.chat(chat)
            proxy.wait_for_saves(saves + 1)
        wait_until(lambda: "a prompt missed" in proxy.log.read_text())
        browser.get(proxy.url + dashboard_target())
        text = look_at(browser, "dashboard")
        for words in ("prefill time saved", "in the system prompt", "The trie", "K and V rows"):
            assert words in text

        browser.find_element(By.NAME, "grep").send_keys("日本語")
        browser.find_element(By.TAG_NAME, "button").click()
        WebDriverWait(browser, 20).until(lambda _: "grep=" in browser.current_url)
        assert "What is the time?" not in look_at(browser, "search")
        browser.find_element(By.PARTIAL_LINK_TEXT, "onerror").click()
        assert HOSTILE in look_at(browser, "conversation")
        browser.find_element(By.LINK_TEXT, "All conversations").click()
        browser.set_window_size(500, 900)
        assert "What is the time?" in look_at(browser, "narrow")

    run("inspect", ARCHIVE, "--html", "page.html")
    browser.set_window_size(1280, 900)
    browser.get(Path("page.html").absolute().as_uri())
    text = look_at(browser, "file")
    for words in ("onerror", "prefill time saved", "in the system prompt", "Bits a value"):
        assert words in text
