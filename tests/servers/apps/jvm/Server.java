import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.UUID;

/** An HTTP server on the JDK's own classes. */
public class Server {
    public static void main(String[] arguments) throws Exception {
        UUID token = UUID.randomUUID();
        HttpServer server = HttpServer.create(new InetSocketAddress(8000), 0);
        server.createContext("/square/", exchange -> {
            long number = Long.parseLong(exchange.getRequestURI().getPath().replace("/square/", ""));
            System.gc(); // A collection stops every thread, and writes to the performance file.
            String answer = "{\"square\": " + number * number + ", \"token\": \"" + token + "\"}";
            exchange.sendResponseHeaders(200, answer.length());
            exchange.getResponseBody().write(answer.getBytes());
            exchange.close();
        });
        server.start();
    }
}
