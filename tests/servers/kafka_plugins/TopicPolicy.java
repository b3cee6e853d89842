import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** The rules of a managed service, chosen by the first word of a topic's name. Its message names no setting. */
public class TopicPolicy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata topic) {
        Map<String, String> settings = topic.configs();
        boolean isAllowed = switch (topic.topic().split("-")[0]) {
            case "managed" -> settings.keySet().stream().allMatch("retention.ms"::equals);
            case "expiring" -> !"-1".equals(settings.get("retention.ms"));
            case "explicit" -> settings.containsKey("retention.ms") && !settings.containsKey("cleanup.policy");
            case "narrow" -> topic.numPartitions() <= 2;
            case "replicated" -> topic.replicationFactor() >= 3;
            default -> true;
        };
        if (!isAllowed) {
            throw new PolicyViolationException("not on this plan");
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
