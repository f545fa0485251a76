"""Run by tests/processes/integrations/test_django.py, on Django 6 and on the backport."""

import os
from datetime import timedelta
from importlib import import_module
from unittest.mock import patch

from asgiref.sync import async_to_sync
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import transaction
from django.test import TestCase, TransactionTestCase, override_settings
from django.utils import timezone

from mqdelay import ConfigurationError, InvalidArgument
from mqdelay.integrations.django import Backend
from mqdelay.testing import VirtualClient
from shop import tasks

backends = import_module(tasks.FRAMEWORK).task_backends
signals = import_module(f"{tasks.FRAMEWORK}.signals")
exceptions = import_module(f"{tasks.FRAMEWORK}.exceptions")
InvalidTask = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError


class Running:
    alias = "default"

    def setUp(self):
        self.mq = self.enterContext(VirtualClient(backends[self.alias].worker(), capture=True))
        self.events, self.finished = [], []
        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            self.connect(signal, self.record)

    def connect(self, signal, receiver):
        signal.connect(receiver)
        self.addCleanup(signal.disconnect, receiver)

    def record(self, signal, sender, task_result):
        self.events.append((sender, task_result.id, task_result.status))
        if signal is signals.task_finished:
            self.finished.append(task_result)

    def outcomes(self):
        return [run.outcome for run in self.mq.runs]


class TaskTests(Running, TestCase):
    def test_a_task_runs_with_the_signals_and_the_result_of_djangos_own(self):
        sent = tasks.add.using(queue_name="mail").enqueue(1, b=2)
        self.mq.advance("2s")
        self.assertEqual(self.events, [(Backend, sent.id, one) for one in ("READY", "RUNNING", "SUCCESSFUL")])
        [done] = self.finished
        self.assertEqual((done.return_value, done.attempts, done.args, done.kwargs), (3, 1, [1], {"b": 2}))
        self.assertEqual(
            (done.task, done.backend, done.enqueued_at), (sent.task, "default", sent.enqueued_at)
        )
        self.assertTrue(done.enqueued_at <= done.started_at == done.last_attempted_at <= done.finished_at)

    def test_run_after(self):
        when = timezone.now() + timedelta(days=30)
        tasks.add.using(run_after=when).enqueue(1)
        tasks.add.using(run_after=when - timedelta(days=60)).enqueue(2)
        self.mq.advance("29d23h")
        self.assertEqual([done.return_value for done in self.finished], [2])
        self.mq.advance("2h")
        self.assertEqual(self.finished[1].task.run_after, when)

    @override_settings(USE_TZ=False)
    def test_a_naive_run_after_is_in_the_projects_zone(self):
        tasks.add.using(run_after=timezone.now() + timedelta(hours=1)).enqueue(1)
        self.mq.advance("55m")
        self.assertEqual(self.finished, [])
        self.mq.advance("10m")
        self.assertEqual(len(self.finished), 1)

    def test_async_tasks_and_aenqueue(self):
        async_to_sync(tasks.add_async.aenqueue)(1, 2)
        self.mq.advance("2s")
        self.assertEqual([done.return_value for done in self.finished], [3])

    def test_a_failure_is_reported_and_kept_but_not_retried(self):
        tasks.succeed_on.enqueue(2)
        with self.assertLogs(tasks.FRAMEWORK, "ERROR") as logs:
            self.mq.advance("1d")
        [done] = self.finished
        self.assertEqual((done.status, done.errors[0].exception_class), ("FAILED", ValueError))
        self.assertIn("attempt 1", done.errors[0].traceback)
        self.assertIs(logs.records[0].exc_info[0], ValueError)
        self.assertEqual(self.outcomes(), ["dead"])

    def test_a_snooze_is_no_failure(self):
        tasks.snooze.enqueue()
        self.mq.advance("90m")
        self.assertEqual([(done.status, done.attempts) for done in self.finished], [("READY", 1)] * 2)

    def test_a_receivers_error_does_not_fail_the_task(self):
        def broken(**_):
            raise RuntimeError

        self.connect(signals.task_started, broken)
        self.connect(signals.task_finished, broken)
        tasks.add.enqueue(1)
        with self.assertLogs("django.dispatch", "ERROR"):
            self.mq.advance("2s")
        self.assertEqual(self.outcomes(), ["done"])

    def test_a_message_can_call_nothing_but_a_task(self):
        for path in ("shop.tasks.undecorated", "shop.tasks.removed"):
            self.mq.publish("django.default", {"task": path})
        self.mq.advance("2s")
        self.assertEqual([type(run.error) for run in self.mq.runs], [InvalidTask] * 2)
        self.assertEqual(self.outcomes(), ["dead"] * 2)

    def test_what_cannot_work_is_refused_at_once(self):
        with self.assertRaisesRegex(InvalidTask, "priority"):
            tasks.add.using(priority=1)
        with self.assertRaisesRegex(InvalidTask, "@task"):
            tasks.task(tasks.undecorated).enqueue()
        with self.assertRaises(InvalidArgument):
            tasks.add.enqueue(float("nan"))
        with self.assertRaisesRegex(InvalidArgument, "999 days"):
            tasks.add.using(run_after=timezone.now() + timedelta(days=1001)).enqueue(1)
        self.assertEqual(self.events, [])
        self.assertFalse(backends["default"].supports_get_result)
        with self.assertRaises(NotImplementedError):
            tasks.add.enqueue(1).refresh()


class OutboxTests(Running, TransactionTestCase):
    alias = "patient"

    def test_only_what_commits_is_sent(self):
        add = tasks.add.using(backend="patient")
        add.enqueue(1)  # In no transaction.
        with transaction.atomic():
            add.enqueue(2)
        with transaction.atomic():
            add.enqueue(3)
            transaction.set_rollback(True)
        self.mq.advance("2s")
        self.assertEqual(sorted(done.return_value for done in self.finished), [1, 2])

    def test_retries_count_attempts(self):
        sent = tasks.succeed_on.using(backend="patient").enqueue(2)
        self.mq.advance("2m")
        self.assertEqual(
            [(one.status, one.attempts) for one in self.finished], [("FAILED", 1), ("SUCCESSFUL", 2)]
        )
        self.assertEqual(self.finished[1].return_value, sent.id)


class SettingsTests(TestCase):
    @patch.dict(os.environ, MQDELAY_URL="")
    def test_a_capture_leaves_no_client_that_would_swallow_later_tasks(self):
        with VirtualClient(capture=True):
            tasks.add.enqueue(1)
        with self.assertRaisesRegex(ConfigurationError, "no URL"):
            tasks.add.enqueue(2)

    def test_mistakes_in_the_options_are_named(self):
        for options, complaint in [
            ({"URL": "x"}, "no option 'URL'; it takes url"),
            ({"outbox": True}, "DATABASES"),
        ]:
            with self.assertRaisesRegex(ImproperlyConfigured, complaint):
                Backend("default", {"OPTIONS": options})

    def test_mistakes_in_the_command_are_named(self):
        for arguments, complaint in [
            (["--queue", "male"], "QUEUES has default, mail"),
            (["--backend", "other"], "is not mqdelay's"),
            (["--backend", "missing"], "'missing' doesn't exist"),
            (["--grace", "soon"], "soon"),
        ]:
            with self.assertRaisesRegex(CommandError, complaint):
                call_command("mqdelay_worker", *arguments)

    @override_settings(TASKS={"default": {"BACKEND": settings.BACKEND, "QUEUES": []}})
    def test_with_any_queue_allowed(self):
        self.assertEqual(backends["default"].worker(["mail"]).topics, ["django.mail"])
        with self.assertRaisesRegex(CommandError, "--queue default"):
            call_command("mqdelay_worker")
        with self.assertRaisesRegex(InvalidTask, "needs another name"):
            tasks.add.using(queue_name="two words")
