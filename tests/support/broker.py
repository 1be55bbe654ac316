"""A real mosquitto on loopback, which .ci/run installs, and a subscriber that it keeps messages for."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from threading import Event

import paho.mqtt.client as paho

from tests.support.client import wait_until
from tests.support.optional import absent

PASSWORD = "s3/cr@tw0rd#1"


class Broker:
    def __init__(self, folder, subscribes=True):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            absent("mosquitto is not installed")
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            self.port, self.tls_port = one.getsockname()[1], other.getsockname()[1]
        self._folder, self.messages = folder / "broker", []
        self._folder.mkdir()
        self._subscribes = subscribes
        self.url = f"mqtt://door:{PASSWORD}@127.0.0.1:{self.port}"
        self._run("mosquitto_passwd", "-b", "-c", "passwords", "door", PASSWORD)
        self.settings = [
            f"user {getpass.getuser()}",
            f"password_file {self._folder}/passwords",
            f"persistence true\npersistence_location {self._folder}/\nmax_queued_messages 0",
            f"listener {self.port} 127.0.0.1",
        ]
        self._subscriber = paho.Client(paho.CallbackAPIVersion.VERSION2, "test", clean_session=False)

    def __enter__(self):
        self.start()
        if not self._subscribes:
            return self
        client, is_ready = self._subscriber, Event()
        client.username_pw_set("door", PASSWORD)
        client.reconnect_delay_set(0.05, 0.05)
        client.on_message = lambda _, __, it: self.messages.append((it.topic, it.payload.decode()))
        client.on_connect = lambda *_: client.subscribe("#", 1)
        client.on_subscribe = lambda *_: is_ready.set()
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        assert is_ready.wait(30)
        return self

    def __exit__(self, *_):
        self._subscriber.disconnect()
        self._process.kill()
        self._process.wait()
        self._subscriber.loop_stop()

    def start(self):
        (self._folder / "settings").write_text("\n".join(self.settings) + "\n")
        command = [self._program, "-c", self._folder / "settings"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def stop(self):
        """It saves the subscription first."""
        self._process.terminate()
        self._process.wait()

    def stall(self, is_stalled=True):
        self._process.send_signal(signal.SIGSTOP if is_stalled else signal.SIGCONT)

    def add_tls(self):
        """It returns the certificate, which is for 127.0.0.1."""
        request = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out certificate"
        )
        self._run("openssl", *request.split(), "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
        files = f"certfile {self._folder}/certificate\nkeyfile {self._folder}/key"
        self.settings.append(f"listener {self.tls_port} 127.0.0.1\n{files}")
        self.stop()
        self.start()
        return self._folder / "certificate"

    def on(self, topic):
        texts = [text for own, text in self.messages.copy() if own == topic]
        return texts if topic.endswith("/status") else list(map(json.loads, texts))

    def _run(self, *command):
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False
