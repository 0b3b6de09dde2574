package hostler.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashSet;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.util.Shell;
import org.apache.hadoop.yarn.server.nodemanager.DefaultContainerExecutor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Runs what Hadoop really writes, with a few lines of shell for {@code hostler yarn launch}. */
final class LaunchScriptTest {
  @TempDir File folder;

  private File written(Map<String, String> environment) throws IOException {
    File script = new File(folder, "launch_container.sh");
    Configuration conf = new Configuration();
    conf.setBoolean("yarn.nodemanager.log-container-debug-info.enabled", false);
    DefaultContainerExecutor executor = new DefaultContainerExecutor();
    executor.setConf(conf);
    try (OutputStream out = Files.newOutputStream(script.toPath())) {
      executor.writeLaunchEnv(
          out,
          environment,
          null,
          Collections.singletonList("printenv GPUS > gpus"),
          new Path(folder.getPath()),
          "alice",
          new LinkedHashSet<>());
    }
    return script;
  }

  private void enter(File script, String key, String launch) throws IOException {
    String log = new File(folder, "it's a log").getPath();
    LaunchScript.rewrite(new Path(script.getPath()), Arrays.asList("sh", "-c", launch), key, log);
  }

  private void run(File script) throws IOException {
    new Shell.ShellCommandExecutor(new String[] {"bash", script.getPath()}, folder).execute();
  }

  private String read(String name) throws IOException {
    return String.join("\n", Files.readAllLines(new File(folder, name).toPath()));
  }

  @Test
  void theLeasesVariablesReplaceTheUsers() throws IOException {
    File script = written(Collections.singletonMap("GPUS", "7"));
    enter(script, "key", "exec bash \"$0\" 'export GPUS=0,1'");
    run(script);
    assertEquals("0,1", read("gpus"));
  }

  @Test
  void nothingOfTheUsersRunsIfTheLeaseCannotBeEntered() throws IOException {
    File script = written(Collections.singletonMap("GPUS", "$(touch ran)"));
    enter(script, "key", "echo refused >&2; exit 1");
    assertThrows(Shell.ExitCodeException.class, () -> run(script));
    assertFalse(new File(folder, "ran").exists());
    assertEquals("refused", read("it's a log"));
  }

  @Test
  void aRelaunchEntersOnlyItsOwnLease() throws IOException {
    File script = written(Collections.emptyMap());
    String launch = "exec bash \"$0\" \"export GPUS=$" + Daemon.KEY + "\"";
    enter(script, "first", launch);
    enter(script, "second", launch);
    run(script);
    assertEquals("second", read("gpus"));
  }

  @Test
  void underDockerOnlyTheLatestLeasesVariablesReplaceTheUsers() throws IOException {
    File script = written(Collections.singletonMap("GPUS", "7"));
    LaunchScript.rewriteForDocker(new Path(script.getPath()), "export GPUS=0,1\ntouch first\n");
    LaunchScript.rewriteForDocker(new Path(script.getPath()), "export GPUS=0\n");
    run(script);
    assertEquals("0", read("gpus"));
    assertFalse(new File(folder, "first").exists());
  }

  @Test
  void aScriptOfAnotherShapeIsRefused() {
    assertThrows(
        IOException.class,
        () -> LaunchScript.entering("#!/bin/sh\ntrue\n", Collections.emptyList(), "key", "log"));
  }
}
