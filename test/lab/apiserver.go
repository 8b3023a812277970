package lab

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const etcdURL = "http://127.0.0.1:2379"

// APIServer is a real kube-apiserver with its etcd. RBAC is enforced.
type APIServer struct {
	// Process is kube-apiserver itself, to kill or freeze.
	*Process
	Etcd *Process
	// Host is on the nodes' network, outside the cluster.
	Host *Host
	URL  string

	dir        string
	client     *http.Client
	token      string
	namespaces sync.Map // those known to exist
}

func (l *Lab) startAPIServer(t TB) *APIServer {
	t.Helper()
	host := l.AddNeighbour(t, "control", 2)
	a := &APIServer{Host: host, URL: "https://" + host.At(IPv4, 6443).String(), dir: filepath.Join(l.Dir, "api")}
	Must(t, os.Mkdir(a.dir, 0o700))
	a.token = a.writeUsers(t)
	a.client = &http.Client{Timeout: 2 * Patience, Transport: &http.Transport{
		DialContext:       host.DialContext,
		TLSClientConfig:   &tls.Config{RootCAs: a.writeCertificate(t), MinVersion: tls.VersionTLS13},
		ForceAttemptHTTP2: true,
	}}
	t.Cleanup(a.client.CloseIdleConnections)

	a.Etcd = host.Spawn(t, "etcd", "--data-dir="+a.file("etcd"), "--unsafe-no-fsync", "--logger=zap", "--log-level=error",
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL, "--heartbeat-interval=20",
		"--election-timeout=100")
	a.Etcd.await(t, "to be healthy", func() error {
		_, err := succeeded(host.Get(etcdURL + "/health"))
		return err
	})
	a.Restart(t)
	a.grantSluice(t)
	return a
}

// Restart kills kube-apiserver if it runs, starts it again over the same etcd
// and waits until it is ready.
func (a *APIServer) Restart(t TB) {
	t.Helper()
	if a.Process != nil {
		a.Kill()
	}
	key := a.file("api.key")
	a.Process = a.Host.Spawn(lasting{t, a.Host.lab.owner}, "kube-apiserver",
		"--etcd-servers="+etcdURL, "--advertise-address="+a.Host.IPv4.String(), "--secure-port=6443",
		"--tls-cert-file="+a.Certificate(), "--tls-private-key-file="+key, "--cert-dir="+a.dir,
		"--token-auth-file="+a.file("tokens.csv"), "--authorization-mode=Node,RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file="+key, "--service-account-signing-key-file="+key,
		"--service-cluster-ip-range="+ServiceNetwork.String(),
		// No controller makes the default service account, or lifts a new node's taint.
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
		"--allow-privileged", "--kubelet-preferred-address-types=InternalIP")
	for _, path := range []string{"/readyz", "/api/v1/namespaces/default/services/kubernetes"} {
		a.await(t, "to serve "+path, func() error {
			_, err := succeeded(a.Request(http.MethodGet, path, "", nil))
			return err
		})
	}
}

func (a *APIServer) grantSluice(t TB) {
	t.Helper()
	role := &rbacv1.ClusterRole{
		ObjectMeta: metav1.ObjectMeta{Name: string(SluiceUser)},
		Rules: []rbacv1.PolicyRule{
			{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"list", "watch"}},
			{
				APIGroups: []string{"networking.k8s.io"}, Resources: []string{"networkpolicies"},
				Verbs: []string{"list", "watch"},
			},
		},
	}
	Must(t, a.applyObject(role))
	for _, name := range []string{role.Name, "system:node-proxier"} {
		Must(t, a.applyObject(&rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: "sluice-as-" + name},
			RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: name},
			Subjects:   []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: string(SluiceUser)}},
		}))
	}
}

// StartControllers runs kube-controller-manager with the named controllers, such
// as "endpointslice-controller", which writes the slices of Services with a selector.
func (a *APIServer) StartControllers(t TB, controllers ...string) *Process {
	t.Helper()
	return a.Host.Spawn(t, "kube-controller-manager", "--kubeconfig="+a.Kubeconfig(AdminUser), "--leader-elect=false",
		"--secure-port=0", "--root-ca-file="+a.Certificate(), "--controllers="+strings.Join(controllers, ","))
}

// Kubectl runs kubectl as the administrator, and returns its output.
func (a *APIServer) Kubectl(t TB, args ...string) string {
	t.Helper()
	return a.Host.Exec(t, "kubectl",
		append([]string{"--kubeconfig=" + a.Kubeconfig(AdminUser), "--cache-dir=" + a.file("cache")}, args...)...)
}

// Request makes one request as the administrator.
func (a *APIServer) Request(method, path, contentType string, body []byte) (Response, error) {
	request, err := http.NewRequestWithContext(context.Background(), method, a.URL+path, bytes.NewReader(body))
	if err != nil {
		return Response{}, err
	}
	request.Header.Set("Authorization", "Bearer "+a.token)
	request.Header.Set("Content-Type", contentType)
	return fetch(a.client, request)
}

func (a *APIServer) replace(_ identity, old, documents []document) error {
	for _, d := range documents {
		unchanged := slices.ContainsFunc(old, func(o document) bool { return bytes.Equal(o.json, d.json) })
		if unchanged && d.kind.Kind == "Service" {
			continue // so that a change of endpoints is timed alone
		}
		if err := a.apply(d); err != nil {
			return fmt.Errorf("apply %s: %w", d.identity, err)
		}
	}
	for _, o := range old {
		if slices.ContainsFunc(documents, func(d document) bool { return d.identity == o.identity }) {
			continue
		}
		response, err := succeeded(a.Request(http.MethodDelete, o.path()+"?gracePeriodSeconds=0", "", nil))
		if err != nil && response.Status != http.StatusNotFound {
			return fmt.Errorf("delete %s: %w", o.identity, err)
		}
	}
	return nil
}

func (a *APIServer) applyObject(object Object) error {
	d, err := encode(object)
	if err != nil {
		return err
	}
	return a.apply(d)
}

// apply makes the object's namespace if need be, and applies the object on the server side.
func (a *APIServer) apply(d document) error {
	if _, known := a.namespaces.Load(d.namespace); !known && d.namespace != "" {
		if err := a.applyObject(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: d.namespace}}); err != nil {
			return err
		}
		a.namespaces.Store(d.namespace, true)
	}
	paths := []string{d.path()}
	if d.hasStatus {
		paths = append(paths, d.path()+"/status")
	}
	for _, path := range paths {
		if _, err := succeeded(a.store(d, path)); err != nil {
			return err
		}
	}
	return nil
}

func (a *APIServer) store(d document, at string) (Response, error) {
	if d.kind.Kind != "Node" {
		return a.Request(http.MethodPatch, at+"?fieldManager=lab&force=true", "application/apply-patch+yaml", d.json)
	}
	// Server-side apply keys a Node's addresses by type, and so refuses two InternalIPs.
	response, err := a.Request(http.MethodPut, at, "application/json", d.json)
	if response.Status == http.StatusNotFound {
		return a.Request(http.MethodPost, path.Dir(at), "application/json", d.json)
	}
	return response, err
}

func (i identity) path() string {
	prefix := path.Join("/apis", i.kind.Group, i.kind.Version)
	if i.kind.Group == "" {
		prefix = path.Join("/api", i.kind.Version)
	}
	if i.namespace != "" {
		prefix = path.Join(prefix, "namespaces", i.namespace)
	}
	resource, _ := meta.UnsafeGuessKindToResource(i.kind)
	return path.Join(prefix, resource.Resource, i.name)
}
