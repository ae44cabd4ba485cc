"""Headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support import USUAL_MALLOC


def chromium(folder):
    browser, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync disable-dev-shm-usage" + (" no-sandbox" if os.geteuid() == 0 else "")
    for flag in (*flags.split(), f"user-data-dir={folder / 'profile'}", "window-size=1300,900"):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(driver, env=os.environ | USUAL_MALLOC))


def find(page, selector):
    return page.find_elements(By.CSS_SELECTOR, selector)
