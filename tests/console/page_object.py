"""Page object for the console. Elements are located by ARIA role and accessible name."""

from dataclasses import dataclass

from playwright.sync_api import Page, expect

ADMIN_KEY = "admin-key-of-the-console-tests"
DETECT_KEY = "detect-key-of-the-console-tests"
# The timeouts only stop a failing test from hanging; they are not performance limits.
DEFAULT_TIMEOUT_MS = 90_000
JOB_TIMEOUT_MS = 900_000
MAX_TAB_PRESSES = 60


@dataclass(frozen=True)
class ConsolePage:
    page: Page

    def open_route(self, route=""):
        self.page.goto(f"/#/{route}")

    def sign_in(self, api_key, route=""):
        self.open_route(route)
        self.page.get_by_label("API key").fill(api_key)
        self.page.keyboard.press("Enter")

    def get_button(self, accessible_name):
        return self.page.get_by_role("button", name=accessible_name, exact=True)

    def get_link(self, accessible_name):
        return self.page.get_by_role("link", name=accessible_name, exact=True)

    def get_region(self, accessible_name):
        return self.page.get_by_role("region", name=accessible_name, exact=True)

    def get_row(self, text):
        return self.page.locator("tbody tr").filter(has_text=text)

    @property
    def dialog(self):
        return self.page.get_by_role("dialog")

    @property
    def alert(self):
        return self.page.get_by_role("alert")

    def click_dialog_button(self, accessible_name):
        self.dialog.get_by_role("button", name=accessible_name, exact=True).click()

    def expect_text(self, text, timeout=DEFAULT_TIMEOUT_MS):
        expect(self.page.locator("body")).to_contain_text(
            text, timeout=timeout, use_inner_text=True
        )

    def expect_active_version(self, version_number):
        expect(self.page.get_by_role("banner")).to_contain_text(f"Live: v{version_number}")

    def focus_with_keyboard(self, locator):
        """Press Tab until `locator` has focus. Fail after MAX_TAB_PRESSES presses."""
        expect(locator).to_be_visible()
        for _ in range(MAX_TAB_PRESSES):
            if locator.evaluate("element => element === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"{locator} has no focus after {MAX_TAB_PRESSES} Tab presses")

    def activate_with_keyboard(self, locator):
        self.focus_with_keyboard(locator)
        self.page.keyboard.press("Enter")

    def drop_file(self, file_name, content):
        data_transfer = self.page.evaluate_handle(
            """([fileName, bytes]) => {
                const dataTransfer = new DataTransfer();
                dataTransfer.items.add(new File([new Uint8Array(bytes)], fileName));
                return dataTransfer;
            }""",
            [file_name, list(content)],
        )
        self.page.locator("h1").dispatch_event("drop", {"dataTransfer": data_transfer})

    def select_file(self, label, file_name, content):
        file_payload = {
            "name": file_name,
            "mimeType": "application/octet-stream",
            "buffer": content,
        }
        self.page.get_by_label(label).set_input_files(file_payload)

    def download_file(self, button):
        """Click `button` and return the name and content of the downloaded file."""
        with self.page.expect_download() as download_info:
            button.click()
        return download_info.value.suggested_filename, download_info.value.path().read_bytes()
