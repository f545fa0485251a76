from django.core.wsgi import get_wsgi_application

application = get_wsgi_application()

import billing.views  # noqa: E402, F401  Django would wait for a request, and `--preload` would miss it.
