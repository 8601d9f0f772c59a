"""Run on two Spark executors, and count the bytes that reach the driver: python benchmarks/cluster.py"""

import json
import os
import tempfile
import time
from pathlib import Path

import data
import pyspark
from pyspark.sql import SparkSession

import undilute

os.environ |= {
    "SPARK_HOME": pyspark.__path__[0],
    "SPARK_SCALA_VERSION": "2.13",
    "SPARK_LOCAL_IP": "127.0.0.1",
}

with tempfile.TemporaryDirectory() as folder:
    spec = data.spec(*data.logs(Path(folder), 1_000_000, 10_000_000), strata="auto")
    spec["trigger"] = {"events": "log", "when": "eligible"}
    settings = {
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": folder,
        "spark.eventLog.compress": "false",
    }
    settings |= {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.executor.memory": "2g"}
    settings |= {"spark.ui.showConsoleProgress": "false"}
    session = SparkSession.builder.master("local-cluster[2,1,2048]").config(map=settings).getOrCreate()
    began = time.perf_counter()
    result = undilute.analyze(spec, engine=session)
    seconds = time.perf_counter() - began
    session.stop()
    logged = [
        json.loads(line)
        for path in Path(folder).glob("eventlog*/events*")
        for line in path.read_text().splitlines()
    ]
    tasks = [
        event for event in logged if event["Event"] == "SparkListenerTaskEnd" and "Task Metrics" in event
    ]
    gap = max(
        abs(one.se / other.se - 1)
        for one, other in zip(result.effects, undilute.analyze(spec).effects, strict=True)
    )
    print(f"{seconds:.0f} s on {len({task['Task Info']['Executor ID'] for task in tasks})} executors")
    print(
        f"{sum(task['Task Metrics']['Result Size'] for task in tasks):,} bytes reached the driver from "
        f"{len(tasks)} tasks"
    )
    print(f"largest relative difference from DuckDB in a standard error: {gap:.1e}")
