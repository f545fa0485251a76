import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.*;
import java.util.*;

/** Usage: URL consume QUEUE COUNT | URL ladder TOPIC DELAY_MS... | URL bridge EXCHANGE DELAY_MS... */
public class Interop {
    // From docs/reference/formats.md.
    static final String[] LEVELS = {"10ms", "100ms", "1s", "10s", "1m", "10m", "1h", "6h", "1d", "10d", "100d"};
    static final int[] BASES = {10, 10, 10, 6, 10, 6, 6, 4, 10, 10, 10};

    public static void main(String[] args) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(args[0]);
        try (var connection = factory.newConnection()) {
            var channel = connection.createChannel();
            channel.confirmSelect();
            for (var number : Arrays.copyOfRange(args, 3, args.length)) {
                switch (args[1]) {
                    case "consume" -> consume(channel, args[2], Integer.parseInt(number));
                    case "ladder" -> intoLadder(channel, args[2], Long.parseLong(number));
                    case "bridge" -> throughBridge(channel, args[2], Long.parseLong(number));
                    default -> throw new IllegalArgumentException(args[1]);
                }
            }
            channel.waitForConfirmsOrDie(60_000);
        }
    }

    static void consume(Channel channel, String queue, int count) throws Exception {
        var deliveries = new java.util.concurrent.LinkedBlockingQueue<Delivery>();
        channel.basicConsume(queue, true, (tag, delivery) -> deliveries.add(delivery), tag -> {});
        for (int i = 0; i < count; i++) {
            var delivery = deliveries.take();
            var properties = delivery.getProperties();
            long due = (Long) properties.getHeaders().get("mqdelay-due");
            System.out.println(String.join("|", delivery.getEnvelope().getRoutingKey(), properties.getMessageId(),
                properties.getContentType(), String.valueOf(properties.getHeaders().get("tenant")),
                String.valueOf(due), System.currentTimeMillis() < due ? "early" : "due",
                HexFormat.of().formatHex(delivery.getBody())));
        }
    }

    static void intoLadder(Channel channel, String topic, long delayMs) throws Exception {
        long due = System.currentTimeMillis() + delayMs;
        long[] digits = new long[LEVELS.length];
        long rest = (delayMs + 9) / 10;
        int first = -1, last = -1;
        for (int i = 0; i < LEVELS.length; rest /= BASES[i++]) {
            digits[i] = rest % BASES[i];
            if (digits[i] != 0) {
                first = first < 0 ? i : first;
                last = i;
            }
        }
        var headers = new HashMap<String, Object>(Map.of("mqdelay-to", "topics", "mqdelay-due", due));
        if (first >= 0) {
            for (int i = first; i <= last; i++) {
                headers.put("mqdelay-" + LEVELS[i], digits[i] == 0 ? "skip" : String.valueOf(digits[i]));
            }
            if (last + 1 < LEVELS.length) {
                headers.put("mqdelay-" + LEVELS[last + 1], "end");
            }
        }
        var properties = new AMQP.BasicProperties.Builder()
            .deliveryMode(2).contentType("application/json").messageId("java-" + delayMs).headers(headers);
        var exchange = first < 0 ? "mqdelay.due" : "mqdelay.level." + LEVELS[first];
        channel.basicPublish(exchange, topic, properties.build(), String.valueOf(delayMs).getBytes(UTF_8));
    }

    /** Once in each type that the client can write. The body is the time at which it is due. */
    static void throughBridge(Channel channel, String exchange, long delayMs) throws Exception {
        for (Object delay : List.of((short) delayMs, (int) delayMs, delayMs, String.valueOf(delayMs))) {
            var properties = new AMQP.BasicProperties.Builder().headers(Map.of("x-delay", delay)).build();
            var due = String.valueOf(System.currentTimeMillis() + delayMs);
            channel.basicPublish(exchange, "order", properties, due.getBytes(UTF_8));
        }
    }
}
