package hostler.yarn;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import java.util.EnumSet;
import java.util.List;
import java.util.stream.Collectors;
import org.apache.commons.io.IOUtils;
import org.apache.hadoop.fs.CreateFlag;
import org.apache.hadoop.fs.FileContext;
import org.apache.hadoop.fs.Path;

/**
 * Makes launch_container.sh enter a lease before it does anything else.
 *
 * <p>That is the first moment at which the container's process is in YARN's own cgroups, and the
 * last at which nothing of its user's has been read. YARN runs the script without arguments. It
 * becomes {@code hostler yarn launch}, which becomes the script again, now confined and with the
 * lease's variables as its argument. The pid stays the same throughout.
 *
 * <p>A Docker container is in its lease before the script runs, and needs only the variables.
 */
final class LaunchScript {
  private static final String SHEBANG = "#!/bin/bash\n";
  private static final String ENTER = "[ $# -gt 0 ] || ";
  private static final String ENTERED = " # Hostler\n";
  private static final String COMMANDS = "\n# Hostler's variables\n";
  private static final String LAUNCH = "\necho \"Launching container\"\n";

  private LaunchScript() {}

  static void rewrite(Path file, List<String> command, String key, String log) throws IOException {
    write(file, entering(read(file), command, key, log));
  }

  static void rewriteForDocker(Path file, String commands) throws IOException {
    write(file, running(read(file), commands));
  }

  private static String read(Path file) throws IOException {
    try (InputStream in = FileContext.getLocalFSFileContext().open(file)) {
      return IOUtils.toString(in, StandardCharsets.UTF_8);
    }
  }

  /** Through Hadoop, which keeps a checksum beside the file. */
  private static void write(Path file, String script) throws IOException {
    FileContext files = FileContext.getLocalFSFileContext();
    try (OutputStream out =
        files.create(file, EnumSet.of(CreateFlag.CREATE, CreateFlag.OVERWRITE))) {
      out.write(script.getBytes(StandardCharsets.UTF_8));
    }
  }

  static String entering(String script, List<String> command, String key, String log)
      throws IOException {
    int launch = findLaunch(script);
    String rest;
    if (script.startsWith(SHEBANG + ENTER)) {
      // A relaunch uses the last launch's script.
      rest = script.substring(script.indexOf(ENTERED) + ENTERED.length());
    } else {
      // After the user's variables, so that the lease's win.
      rest =
          script.substring(SHEBANG.length(), launch) + "\neval \"$1\"" + script.substring(launch);
    }
    String words = command.stream().map(LaunchScript::quoted).collect(Collectors.joining(" "));
    String enter = Daemon.KEY + "=" + quoted(key) + " exec " + words + " \"$0\" 2>" + quoted(log);
    return SHEBANG + ENTER + enter + ENTERED + rest;
  }

  /** Docker has set the lease's variables already, but the script sets its user's over them. */
  static String running(String script, String commands) throws IOException {
    int launch = findLaunch(script);
    // A relaunch uses the last launch's script.
    int earlier = script.lastIndexOf(COMMANDS, launch);
    String start = script.substring(0, earlier < 0 ? launch : earlier);
    return start + COMMANDS + commands + script.substring(launch);
  }

  private static int findLaunch(String script) throws IOException {
    int launch = script.indexOf(LAUNCH);
    if (!script.startsWith(SHEBANG) || launch < 0) {
      throw new IOException("this Hadoop writes a launch script that the adapter does not know");
    }
    return launch;
  }

  private static String quoted(String word) {
    return "'" + word.replace("'", "'\\''") + "'";
  }
}
