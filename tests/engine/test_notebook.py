import sys
import textwrap

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from support import wait_until

import evalbook as eb


class ThisPython(KernelManager):
    @property
    def kernel_spec(self):
        return KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        )


@pytest.fixture
def kernel(home, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(home / "ipython"))
    manager = ThisPython(ip="127.0.0.1", connection_file=str(home / "kernel.json"))
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_notebook_runs_shows_interrupts_and_resumes(kernel, home):
    manager, client = kernel

    def cell(code):
        shown = []
        reply = client.execute_interactive(
            textwrap.dedent(code), output_hook=shown.append, timeout=60
        )
        assert reply["content"]["status"] == "ok", reply["content"].get("traceback")
        return str([message["content"] for message in shown if "code" not in message["content"]])

    shown = cell(
        """
        import asyncio, os, threading, time
        import evalbook as eb

        rows = [{"input": n} for n in range(20)]
        all_twenty = threading.Barrier(20, timeout=30)

        async def echo(input):
            return input

        met = eb.run_experiment(rows, lambda x: all_twenty.wait(), concurrency=20)
        plain = eb.run_experiment(rows, echo, [abs], experiment_name="<b>")
        twin = await eb.async_run_experiment(rows, echo, progress=False)
        print("failed:", [each.summary().failed for each in (met, plain, twin)])
        """
    )
    assert "failed: [0, 0, 0]" in shown
    assert "&lt;b&gt; <progress" in shown and "abs 9.500 (n=20)" in shown and "<b></" not in shown

    cell(
        """
        def slow(input):
            if input == 3:
                open("reached", "w").close()
                time.sleep(0 if os.path.exists("go") else 1)
        """
    )
    client.execute("eb.run_experiment(rows, slow); open('went on', 'w')", stop_on_error=False)
    wait_until((home / "reached").exists)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    assert eb.get_experiment("slow").status == "INTERRUPTED" and not (home / "went on").exists()
    assert "COMPLETED" in cell("print(eb.resume_experiment('slow', slow, progress=False).status)")
