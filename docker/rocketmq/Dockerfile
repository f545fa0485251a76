# Built by build-image, which provides the base and lib/.
ARG BASE
FROM $BASE
COPY lib /opt/rocketmq/lib
COPY bin /usr/local/bin
COPY conf /opt/rocketmq/conf
# Without NAMESRV_ADDR the Java tools look up a host on the internet.
ENV ROCKETMQ_HOME=/opt/rocketmq NAMESRV_ADDR=127.0.0.1:9876
CMD ["serve"]
