import javax.security.auth.callback.Callback;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerExtensionsValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.unsecured.OAuthBearerUnsecuredValidatorCallbackHandler;

/** Kafka's unsecured validator, which also demands the extension logicalCluster=lkc-1 of the user "pooled". */
public class TokenValidator extends OAuthBearerUnsecuredValidatorCallbackHandler {
    @Override
    public void handle(Callback[] callbacks) {
        try {
            super.handle(callbacks);
        } catch (Exception error) {
            throw new IllegalStateException(error);
        }
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerExtensionsValidatorCallback login
                    && login.token().principalName().equals("pooled")
                    && !"lkc-1".equals(login.inputExtensions().map().get("logicalCluster"))) {
                login.error("logicalCluster", "no such cluster");
            }
        }
    }
}
