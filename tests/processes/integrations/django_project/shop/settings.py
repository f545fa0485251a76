import django

SECRET_KEY = "test"
TIME_ZONE = "Asia/Tokyo"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
INSTALLED_APPS = ["mqdelay.integrations.django", *(["django_tasks"] if django.VERSION < (6,) else [])]

BACKEND = "mqdelay.integrations.django.Backend"
TASKS = {
    "default": {"BACKEND": BACKEND, "QUEUES": ["default", "mail"]},
    "patient": {"BACKEND": BACKEND, "OPTIONS": {"retry": ["1m"], "outbox": "default"}},
    "other": {"BACKEND": f"django{'_' if django.VERSION < (6,) else '.'}tasks.backends.dummy.DummyBackend"},
}
