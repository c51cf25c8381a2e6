"""A fork at any moment of a process's first load leaves a child that can load and generate."""

import os

import pytest

from children import python
from nopal.testing import tiny_model


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.parametrize("module", ["numpy", "nopal_llama", "jinja2", "a_plugins_helper"])
def test_a_fork_while_the_loading_thread_imports(tmp_path, module):
    """The import pauses until the fork is done or, if that waits for it, for a moment."""
    code = """
        import faulthandler, importlib.machinery, threading, types
        paused, forked, errors, parent = threading.Event(), threading.Event(), [], os.getpid()
        sys.unraisablehook = errors.append
        sys.path.append(os.path.dirname(sys.argv[1]))
        run = importlib.machinery.SourceFileLoader.exec_module

        def pausing(self, module):
            if os.getpid() == parent and module.__name__ == sys.argv[2]:
                paused.set()
                forked.wait(0.3)
            run(self, module)

        def reply():
            nopal.load
            from nopal.hooks.specs import hookimpl  # which that has imported

            @hookimpl(wrapper=True)
            def rope():
                import a_plugins_helper
                return (yield)

            plugin = types.ModuleType("extension")
            plugin.rope, rope.__module__ = rope, "extension"
            model = nopal.load(sys.argv[1], threads=1, plugins=[plugin])
            model.chat([{"role": "user", "content": "Hi"}], max_tokens=2)

        importlib.machinery.SourceFileLoader.exec_module = pausing
        (loader := threading.Thread(target=reply)).start()
        assert paused.wait(60)
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later(30, exit=True)
            reply()
            os._exit(len(errors))
        forked.set()
        loader.join()
        assert os.waitpid(child, 0)[1] == 0 and not errors, errors
    """
    (tmp_path / "a_plugins_helper.py").touch()
    model = tiny_model("llama", metadata={"tokenizer.chat_template": "{{ messages[0].content }}"})
    python(code, model.write(tmp_path / "m.gguf"), module)
