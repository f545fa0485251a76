# RabbitMQ 4.0 with the official release of the delayed-message plugin.
#
#   docker build -f docker/plugin.Dockerfile -t rabbitmq-delayed docker
#   docker run --hostname rabbitmq -p 127.0.0.1:5672:5672 rabbitmq-delayed
FROM rabbitmq:4.0-management

ARG PLUGIN=rabbitmq_delayed_message_exchange
ARG VERSION=4.0.7
ARG RELEASES=https://github.com/rabbitmq/rabbitmq-delayed-message-exchange/releases/download

ADD --chown=rabbitmq:rabbitmq $RELEASES/v$VERSION/$PLUGIN-$VERSION.ez /opt/rabbitmq/plugins/
RUN rabbitmq-plugins enable --offline $PLUGIN
COPY advanced.config /etc/rabbitmq/
