"""A shop under aws-opentelemetry-distro. An order asks the stock service, and then fails."""

import importlib
import os
import time
from typing import Any

import confined


def instrument() -> None:
    """Starts the distro as `opentelemetry-instrument` does, without the detectors that ask AWS and Kubernetes."""
    nothing = importlib.import_module("opentelemetry.sdk.resources").Resource.get_empty()
    for platform in ("ec2", "eks", "ecs"):
        module = importlib.import_module(f"opentelemetry.sdk.extension.aws.resource.{platform}")
        getattr(module, f"Aws{platform.title()}ResourceDetector").detect = lambda _: nothing
    importlib.import_module("opentelemetry.instrumentation.auto_instrumentation").initialize(swallow_exceptions=False)


instrument()
flask, requests, trace = map(importlib.import_module, ("flask", "requests", "opentelemetry.trace"))
app = flask.Flask("shop")


def order() -> Any:
    trace.get_current_span().set_attributes({"customer": "c-42", "aws.xray.annotations": ["customer"]})
    requests.get(f"http://127.0.0.1:{os.environ['PORT_OF_STOCK']}/stock", timeout=300)
    try:
        return {"price": 1}["discount"]
    except KeyError as error:
        raise ValueError("no discount") from error


def is_sampling_everything() -> bool:
    """The sampler starts at 5%. Only the rule that it fetches through the agent lets this many pass."""
    sampler = trace.get_tracer_provider().sampler
    return all(sampler.should_sample(None, 2**64 - number, "probe").decision.is_sampled() for number in range(1, 20))


app.add_url_rule("/order", view_func=order)
confined.serve(app)
while not is_sampling_everything():
    time.sleep(0.1)
confined.run_until_stopped()
