"""Headless Chromium, which reaches loopback and nothing else."""

import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.common import NoSuchElementException, StaleElementReferenceException, TimeoutException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.servers import Unavailable, janitor


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program or not (driver := shutil.which("chromedriver")):
        raise Unavailable("chromium or chromedriver was not found: install chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    # With the driver's path given, Selenium downloads nothing and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        janitor.watch(pid := browser.service.process.pid)
        yield Page(browser)
    janitor.forget(pid)


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, address, width=1280, scheme="light"):
        self.browser.get("about:blank")
        self.errors()
        self.look(width, scheme)
        self.browser.get(address)

    def look(self, width, scheme):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        wish = {"name": "prefers-color-scheme", "value": scheme}
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [wish]})

    def script(self, source, *arguments):
        return self.browser.execute_script(source, *arguments)

    def texts(self, selector):
        """The text of each match, read in one step so that no update comes between."""
        return self.script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def until(self, condition):
        passing = (NoSuchElementException, StaleElementReferenceException)
        try:
            return WebDriverWait(self.browser, 40, 0.05, passing).until(lambda _: condition())
        except TimeoutException:
            raise AssertionError(f"the page shows {self.texts('body')}, with {self.errors()}") from None

    def shows(self, text, selector="main"):
        self.until(lambda: any(text in each for each in self.texts(selector)))

    def click(self, text, within="main"):
        """Click the first link, button or summary with this text."""
        kinds = "self::a or self::button or self::summary"
        path = f'//{within}//*[{kinds}][normalize-space() = "{text}"]'
        self.until(lambda: self.browser.find_element(By.XPATH, path).click() is None)

    def errors(self):
        """What the console has shown since the last call: script errors, failed requests, blocked content."""
        return [entry["message"] for entry in self.browser.get_log("browser")]
