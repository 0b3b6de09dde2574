package hostler.yarn;

import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.util.Shell.ShellCommandExecutor;

/** Asks the daemon through {@code hostler yarn}, since Java has no Unix sockets before 16. */
final class Daemon {
  static final String PROGRAM = "yarn.nodemanager.hostler.program";
  static final String SOCKET = "yarn.nodemanager.hostler.socket";
  static final String TIMEOUT = "yarn.nodemanager.hostler.timeout";
  static final String WITHDRAW_AFTER = "yarn.nodemanager.hostler.withdraw-after";

  /** A variable, because everybody can read a process's arguments. */
  static final String KEY = "HOSTLER_YARN_KEY";

  private static final int EXIT_UNAVAILABLE = 69;
  private static final long NO_LIMIT = 0;
  private static final ObjectMapper JSON =
      new ObjectMapper().disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES);

  /** The daemon gave no answer, which is not a refusal. */
  static final class Unavailable extends IOException {
    private static final long serialVersionUID = 1;

    Unavailable(String message) {
      super(message);
    }
  }

  private final String program;
  private final String socket;
  final long timeoutMs;

  /** A daemon that restarts costs no capacity. One that stays away must not attract containers. */
  final long withdrawAfterMs;

  Daemon(Configuration conf) throws IOException {
    program = absolute(conf, PROGRAM, "/usr/bin/hostler");
    socket = absolute(conf, SOCKET, "/run/hostler/hostler.sock");
    timeoutMs = milliseconds(conf, TIMEOUT, 10);
    withdrawAfterMs = milliseconds(conf, WITHDRAW_AFTER, 60);
  }

  private static long milliseconds(Configuration conf, String key, long usual) throws IOException {
    String why = key + " must be more than 0, like " + usual + "s, not \"" + conf.get(key) + "\"";
    try {
      long time = conf.getTimeDuration(key, usual, TimeUnit.SECONDS, TimeUnit.MILLISECONDS);
      if (time > 0) {
        return time;
      }
    } catch (NumberFormatException e) {
      throw new IOException(why, e);
    }
    throw new IOException(why);
  }

  /** A relative path would be looked up in a container's folder, which its user fills. */
  private static String absolute(Configuration conf, String key, String usual) throws IOException {
    String path = conf.getTrimmed(key, usual);
    if (!new File(path).isAbsolute()) {
      throw new IOException(key + " must be an absolute path, not \"" + path + "\"");
    }
    return path;
  }

  Offer offer(Collection<String> types) throws IOException {
    List<String> command = command("offer", "--");
    command.addAll(types);
    return JSON.readValue(run(command, Collections.emptyMap()), Offer.class);
  }

  /** Returns the id of a lease that may still be waiting. */
  long lease(List<String> flags, String key) throws IOException {
    List<String> command = command("lease");
    command.addAll(flags);
    return JSON.readValue(run(command, Collections.singletonMap(KEY, key)), Long.class);
  }

  /** Waits until Docker can start a lease's container. Returns commands for its launch script. */
  String ready(long lease) throws IOException {
    // The daemon bounds this wait, by yarn.wait and by the plugin's time for preparing.
    List<String> command = command("ready", Long.toString(lease));
    return JSON.readValue(run(command, Collections.emptyMap(), NO_LIMIT), String.class);
  }

  void release(long lease) throws IOException {
    run(command("release", Long.toString(lease)), Collections.emptyMap());
  }

  List<String> command(String... words) {
    List<String> command =
        new ArrayList<>(
            Arrays.asList(program, "--socket=" + socket, "yarn", "--timeout=" + timeoutMs + "ms"));
    command.addAll(Arrays.asList(words));
    return command;
  }

  private String run(List<String> command, Map<String, String> variables) throws IOException {
    // The program keeps the deadline itself. This one is for a program that hangs.
    return run(command, variables, 2 * timeoutMs);
  }

  private String run(List<String> command, Map<String, String> variables, long limitMs)
      throws IOException {
    ShellCommandExecutor shell =
        new ShellCommandExecutor(command.toArray(new String[0]), null, variables, limitMs, false);
    try {
      shell.execute();
      return shell.getOutput();
    } catch (IOException e) {
      if (shell.isTimedOut()) {
        throw new Unavailable(
            String.format(
                "the daemon at %s does not answer: %s did not end within %d ms",
                socket, program, limitMs));
      }
      String why = String.valueOf(e.getMessage()).trim().replaceFirst("(?m)^error: ", "");
      throw shell.getExitCode() == EXIT_UNAVAILABLE ? new Unavailable(why) : new IOException(why);
    }
  }
}
