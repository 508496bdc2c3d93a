"""/metrics, read by Prometheus's own client library. Argument: URL."""

import json
import sys
from urllib.request import ProxyHandler, build_opener

from prometheus_client.openmetrics.parser import text_string_to_metric_families


def get(path):
    return build_opener(ProxyHandler({})).open(sys.argv[1] + path).read().decode()


samples = [sample for family in text_string_to_metric_families(get("/metrics")) for sample in family.samples]


def value(name, **labels):
    [found] = [s.value for s in samples if s.name == f"enginery_{name}" and s.labels == labels]
    return found


report = json.loads(get("/api/v1/jobs/tiny/report"))
assert value("builds_total", model="tiny", result="passed") == 1
assert value("builds_total", model="refused", result="failed") == 1
assert value("build_step_seconds_count", step="compile") == 1
assert value("job_phase", model="refused", phase="failed") == value("jobs", phase="ready") == 1
assert value("gate_kl_mean", model="tiny") == report["kl_mean"]
assert value("gate_top1", model="tiny") == report["top1"]
assert value("engine_bytes", model="tiny") == report["bytes"]
assert value("builds_queued") == value("requests_open", model="tiny", state="queued") == 0
assert value("requests_total", model="tiny", status="200") == 3
assert value("requests_total", model="tiny", status="400") == 1
# HI!, its end token, twenty letters, and three of a beam search, which has no speed.
assert value("tokens_total", model="tiny", kind="completion") == 27
for name, count in [("time_to_first_token_seconds", 3), ("tokens_per_second", 2)]:
    assert value(f"{name}_count", model="tiny") == count and value(f"{name}_sum", model="tiny") > 0
assert not any("made-up" in sample.labels.values() for sample in samples)
