"""Training page, on a service with object storage and no worker, so jobs stay queued."""

import httpx
import pytest
from playwright.sync_api import expect

from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from support.files import make_crate_files, make_zip_bytes
from support.servers import to_environment_variables
from support.service import NO_WORKER_COMMAND, run_test_service

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def storage_settings(minio):
    return minio.make_isolated_settings()


@pytest.fixture(scope="module")
def service(service_directory, storage_settings):
    with run_test_service(
        service_directory, to_environment_variables(storage_settings), NO_WORKER_COMMAND
    ) as running_service:
        yield running_service


@pytest.fixture
def submit_job(console, service_directory, storage_settings):
    """Open the training page. Return a function that submits the form and returns the job row."""

    def submit_form():
        console.get_button("Start the job").click()
        console.expect_text("Waiting for a worker")
        with Registry(
            Settings(data_dir=service_directory / "data", **storage_settings)
        ).read_transaction() as db:
            return jobs.get_job(db, console.page.url.rpartition("/")[2])

    console.open_route("teach")
    return submit_form


def get_class_checkbox(console, class_name):
    return console.get_region("2. Check report").get_by_role(
        "checkbox", name=class_name, exact=True
    )


def test_validation_report_lists_errors_by_file(console):
    console.open_route("teach")
    dataset_files = make_crate_files(a_json=None, b_ply=b"ply")
    console.select_file("Choose a dataset", "broken.zip", make_zip_bytes(dataset_files))
    for file_name in ("a.npy", "b.ply"):
        expect(console.alert.get_by_role("listitem").filter(has_text=file_name)).to_have_count(1)
    console.drop_file("<i>.zip", b"not a zip")
    expect(console.alert).to_contain_text("<i>.zip")


def test_unit_change_revalidates_dataset_and_sets_job_option(console, submit_job):
    console.select_file("Choose a dataset", "crates.zip", make_zip_bytes(make_crate_files()))
    expect(console.get_row("crate")).to_contain_text("1.00 × 1.00 × 1.00")  # noqa: RUF001
    console.page.get_by_label("Unit").select_option("ft")
    expect(console.get_row("crate")).to_contain_text("0.30")
    job = submit_job()
    assert (job.kind, job.classes, job.options["unit"]) == ("incremental", ["crate"], "ft")


def test_class_table_preselects_new_classes_and_extends_existing_class(
    console, train_dataset, submit_job
):
    console.page.get_by_label("Choose a dataset").set_input_files(train_dataset)
    expect(get_class_checkbox(console, "plant")).to_be_checked()
    expect(get_class_checkbox(console, "chair")).not_to_be_checked()
    for class_name in ("plant", "piano"):
        get_class_checkbox(console, class_name).uncheck()
    console.get_button("Start the job").click()
    expect(console.alert).to_contain_text("select at least one class")
    get_class_checkbox(console, "chair").check()
    console.page.get_by_label("Go live").select_option("never")
    console.page.get_by_text("More options").click()
    console.page.get_by_label("labelled in full").check()
    console.page.get_by_label("Validation dataset").set_input_files(train_dataset)
    job = submit_job()
    assert (job.classes, job.validation) == (["chair"], job.dataset)
    assert (job.options["existing"], job.options["promote"]) == ("extend", "never")
    assert job.options["labelled"]
    assert not {"chair", "plant", "piano"} & {*job.options["labelled"]}


def test_training_page_submits_base_job_from_s3_dataset(console, client, submit_job):
    presigned_upload = client.http.post("/uploads", json={"files": ["crates.zip"]}).json()
    upload_response = httpx.put(
        presigned_upload["urls"]["crates.zip"],
        content=make_zip_bytes(make_crate_files()),
        trust_env=False,
    )
    assert upload_response.is_success
    console.get_button("From S3").click()
    console.page.keyboard.type(f"{presigned_upload['source']}\n")
    console.expect_text("The dataset can be used")
    console.page.get_by_label("Add to").select_option(label="Nothing: train a new base")
    job = submit_job()
    assert (job.kind, job.classes, job.source) == ("base", ["crate"], presigned_upload["source"])
