package synthetic

import (
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestCreateChangeAndDelete(t *testing.T) {
	l := lab.New(t, lab.Options{APIServer: true})
	cluster, err := Set{Namespace: "default", Services: 2, Endpoints: 1001}.In(l.API.Kubeconfig(lab.AdminUser),
		func(config *rest.Config) { config.Dial = l.Node1.DialContext })
	lab.Must(t, err)
	list := func() string {
		return l.API.Kubectl(t, "get", "services,endpointslices", "--selector="+Label,
			`--output=jsonpath={range .items[*]}{.metadata.name}={.endpoints[0].addresses[0]} {end}`)
	}
	for range 2 {
		lab.Must(t, cluster.Create(t.Context()))
	}
	lab.Must(t, cluster.Change(t.Context(), 1, 1))
	const want = "synthetic-0= synthetic-1= synthetic-0-0=198.18.0.0 synthetic-0-1=198.18.3.232 " +
		"synthetic-1-0=198.18.3.232 synthetic-1-1=198.18.7.209"
	if got := strings.TrimSpace(list()); got != want {
		t.Errorf("the cluster has %q, want %q", got, want)
	}
	lab.Must(t, cluster.Delete(t.Context()))
	if left := strings.TrimSpace(list()); left != "" {
		t.Errorf("%q is left", left)
	}
}
