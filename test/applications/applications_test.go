// Package applications runs real programs through Services. Each relies on something that a relay could get wrong.
package applications

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// start returns a lab whose first node relays every flow, and a client there.
func start(t *testing.T, options lab.Options) (*lab.Lab, *lab.Pod) {
	l := lab.New(t, options)
	client := l.Node1.AddPod(t, "client")
	l.Node1.StartSluice(t, "--default-lane=relay")
	return l, client
}

func requireRelayed(t *testing.T, l *lab.Lab) {
	if l.Node1.Metrics(t).Sum("sluice_relay_flows_total") == 0 {
		t.Error("no flow went through the relay")
	}
}

func awaitBody(t *testing.T, from *lab.Host, url, want string) {
	t.Helper()
	lab.Eventually(t, url+" to say "+want, func() error {
		response, err := from.Get(url)
		if err == nil && response.Body != want {
			return fmt.Errorf("it says %d %q", response.Status, response.Body)
		}
		return err
	})
}

// serveName answers each HTTP request with the pod's name.
func serveName(t *testing.T, pod *lab.Pod) lab.Endpoint {
	return pod.Handle(t, 8080, func(conn *net.TCPConn) {
		if _, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			fmt.Fprintf(conn, "HTTP/1.0 200 OK\r\n\r\n%s", pod.Name())
		}
	})
}

// libpq moves on to the next host only if connect() fails. A reset after a completed handshake ends the attempt.
func TestPostgreSQLFailsOverToItsNextHost(t *testing.T) {
	t.Parallel()
	l, client := start(t, lab.Options{})
	database, dead, data := l.Node2.AddPod(t, "database"), l.Node2.AddPod(t, "dead"), filepath.Join(t.TempDir(), "data")
	// PostgreSQL refuses to run as root.
	asUser := []string{"--user", "--map-user=1000", "--map-group=1000"}
	database.Exec(t, "unshare",
		append(asUser, lab.Program(t, "initdb"), "--no-sync", "--no-locale", "--username=lab", data)...)
	lab.Must(t, os.WriteFile(filepath.Join(data, "pg_hba.conf"), []byte("host all all all trust\n"), 0o600))
	server := database.Spawn(t, "unshare",
		append(asUser, lab.Program(t, "postgres"), "-D", data, "-h", "*", "-k", "", "-F")...)
	t.Cleanup(func() { _ = server.Terminate(lab.Patience) })
	server.AwaitLog(t, "ready to accept connections")
	spare, refusing, empty := l.Service("spare", database.Endpoint(5432)),
		l.Service("refusing", dead.Endpoint(5432), dead.Endpoint(5433)), l.Service("empty")
	l.Apply(t, spare, refusing, empty)
	l.Settle(t)
	for _, family := range lab.Families {
		hosts := fmt.Sprint(refusing.ClusterIP(family).Addr(), ",", empty.ClusterIP(family).Addr(), ",",
			spare.ClusterIP(family).Addr())
		got := client.Exec(t, "psql", "--no-psqlrc", "-At", "user=lab dbname=postgres port=80 host="+hosts, "-c",
			"select host(inet_client_addr())")
		if strings.TrimSpace(got) != client.IP(family).String() {
			t.Errorf("the database says that its client is %q, want %s", got, client.IP(family))
		}
	}
	requireRelayed(t, l)
}

const haproxyConfig = `global
	maxconn 100
defaults
	mode tcp
	timeout connect 1s
	retries 0
	timeout client 30s
	timeout server 30s
listen site
	bind :8000
	server primary %s check inter 300ms fall 2 rise 2
	server spare %s check inter 300ms backup
`

// A TCP check passes on any completed handshake, so a relay that accepted first would keep a dead primary in use.
func TestHAProxysChecksTurnToTheBackup(t *testing.T) {
	t.Parallel()
	l, client := start(t, lab.Options{})
	pod := l.Node2.AddPod(t, "primary")
	primary, spare := l.Service("primary", serveName(t, pod)), l.Service("spare", serveName(t, l.Node2.AddPod(t, "spare")))
	l.Apply(t, primary, spare)
	client.Spawn(t, "haproxy", "-db", "-f", l.WriteFile(t, "haproxy.cfg",
		fmt.Sprintf(haproxyConfig, primary.ClusterIP(lab.IPv4), spare.ClusterIP(lab.IPv6))))
	const site = "http://127.0.0.1:8000"
	awaitBody(t, client.Host, site, "primary")
	for _, fault := range []string{"reject with tcp reset", "drop"} {
		pod.Nft(t, "table inet fault { chain in { type filter hook input priority 0; tcp dport 8080 "+fault+"; }; }")
		awaitBody(t, client.Host, site, "spare")
		pod.Nft(t, "delete table inet fault")
		awaitBody(t, client.Host, site, "primary")
	}
	requireRelayed(t, l)
}

const nginxConfig = `daemon off; master_process off; pid %[1]s/nginx.pid; error_log stderr;
events {}
http {
	access_log off;
	client_body_temp_path %[1]s; proxy_temp_path %[1]s; fastcgi_temp_path %[1]s; uwsgi_temp_path %[1]s; scgi_temp_path %[1]s;
	resolver %[2]s valid=1s;
	resolver_timeout 2s;
	server {
		listen 8000;
		location / { proxy_pass http://$arg_to; }
	}
}`

// nginx has no search list, and keeps one UDP socket for all its queries.
func TestNginxResolvesShortNames(t *testing.T) {
	t.Parallel()
	l, client := start(t, lab.Options{APIServer: true})
	dns, web := l.DNSService(l.Node2.AddPod(t, "coredns").StartCoreDNS(t)),
		l.Service("web", serveName(t, l.Node2.AddPod(t, "web-0")))
	l.Apply(t, dns, web)
	client.Spawn(t, "nginx", "-e", "stderr", "-c",
		l.WriteFile(t, "nginx.conf", fmt.Sprintf(nginxConfig, t.TempDir(), dns.ClusterIP(lab.IPv4))))
	for _, name := range []string{"web.default.svc.cluster.local", "web", "web.default"} {
		awaitBody(t, client.Host, "http://127.0.0.1:8000/?to="+name, "web-0")
	}
	l.Apply(t, dns.SetEndpoints(l.Node1.AddPod(t, "next").StartCoreDNS(t)),
		l.Service("later", serveName(t, l.Node1.AddPod(t, "later-0"))))
	awaitBody(t, client.Host, "http://127.0.0.1:8000/?to=later", "later-0")
}

// etcd speaks gRPC. Its watch is one long stream, which must outlive the hand-off and the daemon.
func TestGRPCStreamsOutliveTheDaemon(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client, store := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "etcd")
	service := l.Service("etcd", store.Endpoint(2379), store.Endpoint(2399))
	l.Apply(t, service)
	daemon := l.Node1.StartSluice(t, "--default-lane=relay")
	store.Spawn(t, "etcd", "--data-dir="+t.TempDir(), "--listen-client-urls=http://[::]:2379",
		"--advertise-client-urls=http://localhost:2379")
	via := func(family lab.Family) string { return "--endpoints=" + service.ClusterIP(family).String() }
	watch := client.Spawn(t, "etcdctl", via(lab.IPv4), "--dial-timeout=1m", "watch", "--rev=1", "key")
	put := func(value string) {
		lab.Eventually(t, "etcd to take a value", func() error {
			if result := client.TryExec(t, strings.NewReader(value), "etcdctl", via(lab.IPv6), "put",
				"key"); result.Code != 0 {
				return errors.New(result.String())
			}
			return nil
		})
		watch.AwaitLog(t, value)
	}
	streams := func() []string {
		var clients []string
		for _, flow := range l.Node1.Flows(t, "--carrier=handoff", "--address="+client.IPv4.String()) {
			clients = append(clients, flow.Client+" "+flow.State)
		}
		return clients
	}
	put(strings.Repeat("large", 100_000))
	var before []string
	lab.Eventually(t, "the watch to be handed off", func() error {
		before = streams()
		if len(before) != 1 {
			return fmt.Errorf("the kernel has %q", before)
		}
		return nil
	})
	daemon.Kill()
	put("without a daemon")
	if after := streams(); !slices.Equal(before, after) {
		t.Errorf("the watch had the connection %q, and now has %q", before, after)
	}
}
